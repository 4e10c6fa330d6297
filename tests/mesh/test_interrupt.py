import signal
import subprocess
import sys
import time

SCRIPT = """
import jax, jaxcoll, numpy as np, signal
signal.signal(signal.SIGINT, signal.default_int_handler)
jax.config.update("jax_num_cpu_devices", 2)
mesh = jax.sharding.Mesh(jax.devices()[:2], ("i",))

@jax.jit
@jax.shard_map(mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P("i"))
def skips(x):
    return jax.lax.cond(x[0] > 0, lambda: x + jaxcoll.allreduce(x, "i"), lambda: x)

skips(np.ones(2)).block_until_ready()
print("waiting", flush=True)
skips(np.arange(2.0)).block_until_ready()
"""


def test_ctrl_c_ends_a_program_that_waits_for_a_rank():
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", SCRIPT], text=True, **pipes) as program:
        try:
            assert program.stdout.readline() == "waiting\n"
            time.sleep(0.5)
            program.send_signal(signal.SIGINT)
            _, errors = program.communicate(timeout=20)
        finally:
            program.kill()
    assert "KeyboardInterrupt" in errors
