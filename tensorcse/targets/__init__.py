"""The runtimes: what each needs in memory, how a plan is lowered for it, and measured."""
