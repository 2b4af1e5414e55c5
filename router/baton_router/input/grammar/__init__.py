"""Turns a request's JSON schema, regex, EBNF or tools into a grammar that llguidance can enforce.

The router compiles each new grammar once, to reject a bad or slow one before any worker sees it.
The workers then compile the same source again, and compute the token masks.

    spec.py             `GrammarSpec`: the client's constraints, and where they go in the output
    compiler.py         caches results, and sends new specs to a child process
    compile_worker.py   that process: it translates and compiles each spec under a CPU time limit
    translation.py      turns a spec into llguidance's source
    answer_check.py     checks a finished answer against its JSON schema

llguidance lacks much of JSON Schema. `schema_drafts.py` reads any draft into one form, and
`schema_cases.py` resolves its logic. `schema_rewriting.py` then writes what llguidance can enforce,
with the help of `schema_patterns.py` and `string_formats.py`.

llguidance's lexer is greedy and never backtracks, so a GBNF or Lark grammar cannot be passed on as
it is. `syntax.py` parses it into the expressions of `ast.py`. `lexemes.py` then chooses lexemes
that keep its language, with the help of `overruns.py`.
"""
