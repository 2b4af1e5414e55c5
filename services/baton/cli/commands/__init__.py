"""The subcommands and their flags. Each imports what it runs, so that none pays for another."""
