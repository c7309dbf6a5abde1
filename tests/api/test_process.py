"""The core and a model when the process exits, forks, runs long or runs out of threads.

Each case needs a new interpreter.
"""

import json
import subprocess
import sys

import pytest

from support import TESTS_DIRECTORY, tiny_vision

CHILD = """
import ctypes, os, threading, time
import numpy as np
from edgeinfer import _core
from edgeinfer.backends.base import Batch
from edgeinfer.backends.lowering import lower
from edgeinfer.ir.program import Attention, Input, Program

x = Input("x", 64)
op = Attention("y", 64, x, x, x, 16, 1.0)
program = lower(Program.from_values([x], [op], [op]), {})
executor = _core.CpuExecutor(program, _core.kernel_sets()[-1], _core.Pool(3, []), 512, "float32")
ones, positions = np.ones((512, 64), np.float32), np.arange(512, dtype=np.int32)

def step():
    y = executor.run(Batch({"x": ones}, 0 * positions, positions, [positions[None, :8]], 512)).outputs["y"]
    assert abs(y - 1).max() < 1e-6

def keep_stepping():
    executor.reserve_blocks(0, 8)
    started = threading.Event()
    def loop():
        while True:
            step()
            started.set()
    threading.Thread(target=loop, daemon=True).start()
    started.wait()
"""


class TestProcess:
    def run(self, code):
        done = subprocess.run([sys.executable, "-c", CHILD + code], capture_output=True, text=True, timeout=120)
        assert done.returncode == 0, done.stderr

    def test_a_daemon_thread_may_be_in_a_step_at_exit(self):
        self.run("""
class SlowExit:
    def __del__(self, sleep=time.sleep):
        sleep(0.5)
os.last_to_go = SlowExit()
keep_stepping()
""")

    def test_a_fork_in_the_middle_of_a_step_inherits_no_tasks(self):
        self.run("""
def overwrite_stack(together):
    together.wait()
    repr(eval("[" * 90 + "]" * 90))
    together.wait()

keep_stepping()
for _ in range(3):
    time.sleep(0.01)
    if not (child := os.fork()):
        # New threads reuse the parent's thread stacks, which held the step's job.
        together = threading.Barrier(8)
        for _ in range(7):
            threading.Thread(target=overwrite_stack, args=[together]).start()
        overwrite_stack(together)
        executor.reserve_blocks(0, 8)
        time.sleep(0.05)
        step()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
os._exit(0)
""")

    def test_steps_run_when_thread_creation_fails(self):
        self.run("""
libc, attributes = ctypes.CDLL(None), (ctypes.c_long * 16)()
libc.pthread_attr_init(attributes)
libc.pthread_attr_setstacksize(attributes, ctypes.c_size_t(1 << 60))
assert libc.pthread_setattr_default_np(attributes) == 0
executor.reserve_blocks(0, 8)
step()
""")


MODEL = """
import atexit, faulthandler, itertools, os, sys, threading, time, warnings
warnings.simplefilter("ignore", DeprecationWarning)  # of a fork among threads
sys.path.append(sys.argv[1])
directory = sys.argv[2]

def keep_working(model, kinds):
    begun = threading.Semaphore(0)
    def loop(kind):
        for seed in itertools.count(1):
            kind(model, seed)
            if seed == 1:
                begun.release()
    for kind in kinds:
        threading.Thread(target=loop, args=[kind], daemon=True).start()
    for kind in kinds:
        begun.acquire()
"""


@pytest.fixture(scope="module")
def run_model(tmp_path_factory):
    directory = tiny_vision.write_checkpoint(tmp_path_factory.mktemp("smolvlm"), "smolvlm")

    def run(code):
        command = [sys.executable, "-c", MODEL + code, TESTS_DIRECTORY, directory]
        done = subprocess.run(command, capture_output=True, text=True, timeout=300)
        assert (done.returncode, done.stderr) == (0, ""), done.stderr
        return done.stdout

    return run


def test_the_process_may_exit_amid_any_work(run_model):
    run_model("""
import edgeinfer
from support import workloads
from edgeinfer.entrypoints.server.process import Server, bind_socket
from edgeinfer.entrypoints.server.settings import Settings
from urllib.request import ProxyHandler, Request, build_opener

model, listener = edgeinfer.load(directory, context=1 << 16), bind_socket("127.0.0.1", 0, has_key=False)
server = Server(model, Settings(("tiny",)))
threading.Thread(target=server.run, args=[[listener]], daemon=True).start()
while not server.started:
    time.sleep(0.01)
url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1/completions"
body = b'{"model": "tiny", "prompt": "Hi", "stream": true, "ignore_eos": true, "max_tokens": 60000}'
reply = build_opener(ProxyHandler({})).open(Request(url, body, {"Content-Type": "application/json"}))
reply.readline()
session = model.session()
next(stream := session.stream("Hi"))
keep_working(model, workloads.KINDS)

class SlowExit:
    def __del__(self, sleep=time.sleep):
        sleep(0.2)
os.last_to_go = SlowExit()
""")


def test_a_model_works_after_the_main_thread_has_ended(run_model):
    output = run_model("""
@atexit.register  # before any of the library's, so it runs after them
def generate_at_exit():
    print(len(session.generate([3], max_new_tokens=2, ignore_eos=True).tokens))

import edgeinfer
from support import workloads
model = edgeinfer.load(directory)
session = model.session()

def generate_after_main_thread():
    threading.main_thread().join()
    results_match = workloads.image(edgeinfer.load(directory), 0) == workloads.image(model, 0)
    print(results_match and bool(workloads.schema(model, 0)))
threading.Thread(target=generate_after_main_thread).start()
""")
    assert output.split() == ["True", "2"]


def test_a_child_works_whatever_its_parents_threads_were_doing(run_model):
    run_model("""
import edgeinfer
from support import workloads
model, reference_model = edgeinfer.load(directory), edgeinfer.load(directory)
expected = [kind(reference_model, 0) for kind in workloads.KINDS]
keep_working(model, workloads.KINDS)
for _ in range(int(os.environ.get("FUZZ_EXAMPLES", 4))):
    time.sleep(0.01)
    if not (child := os.fork()):
        faulthandler.dump_traceback_later(20, exit=True)
        assert [kind(model, 0) for kind in workloads.KINDS] == expected
        model.close()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
os._exit(0)
""")


def test_generations_and_loads_leave_memory_threads_and_descriptors_flat(run_model):
    report = run_model(
        "import json; from support import workloads; print(json.dumps(workloads.measure(directory, 60, 6)))"
    )
    for growth in json.loads(report).values():
        assert growth["threads"] <= 0 and growth["descriptors"] <= 0
        assert growth["kib"] < 2048 and growth["objects"] < 100
