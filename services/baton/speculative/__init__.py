"""The drafters of speculative decoding, which guess tokens for the target model to verify.

The scheduler's `Speculator` decides how many drafts a step has, and the runner's `Verification`
accepts them. Neither names a drafter. docs/internals/speculation.md describes the whole.
"""
