"""The scheduler: can these pods run, for this team, now?

`scheduling_pass` is the one loop, and the place to start reading. It takes a `state`, goes through
the line in `order`, and tries `admission` and then `preemption` for each workload. One that gets
neither is given a slot on the `timeline`. `queries` and `replay` run the same pass to ask what
would happen.
"""
