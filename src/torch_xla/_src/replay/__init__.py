"""`torch_xla.compile(step, replay=True)`: records a whole step once, and then runs it without its Python code.

`tracing` sees the `variables` and attributes that the code reads, and `state` follows those to the `places` that hold
its inputs. What `kinds` cannot guard is refused. A `recording` has that state as `guards`, and what the step
did to it as effects. `replayer` chooses a recording, or has the `recorder` make one.
"""
