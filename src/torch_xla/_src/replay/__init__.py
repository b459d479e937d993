"""`torch_xla.compile(step, replay=True)`: records a whole step once, and then runs it without its Python code.

`tracing` learns which names the code uses, and `places` finds the Python state that it can reach by them. A `recording`
holds that state as guards, and what the step did to it as effects. `replayer` chooses a recording, or makes one.
"""
