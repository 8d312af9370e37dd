"""Has TensorBoard and NumPy read what luamoe writes, and the other way round. A step of .ci/run."""
import ctypes
import json
import math
import os
import subprocess
import sys
import tempfile
import unittest

import numpy
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


def lua(code):
    subprocess.run(["./run", "--device", "cpu"], input=code, text=True, check=True)


class Files(unittest.TestCase):
    def setUp(self):
        scratch = tempfile.TemporaryDirectory()
        self.addCleanup(scratch.cleanup)
        self.folder = scratch.name

    def test_tensorboard_reads_the_scalars_of_a_resumed_run(self):
        lua(f"""
            local layer = moe.nn.MoE {{ d_model = 4, d_ff = 4, num_experts = 2 }}
            local report = moe.Report("{self.folder}")
            for step = 1, 3 do report:log(step, {{ ["loss/train"] = 1 / step }}) end
            report = moe.Report("{self.folder}", {{ model = layer, done = 2 }})
            layer(moe.randn {{ 8, 4 }});
            report:log(2 ^ 33, {{ ["loss/train"] = -7.5, ['<b>&"é'] = 0 / 0 }})""")
        events = EventAccumulator(self.folder).Reload()
        self.assertCountEqual(["loss/train", '<b>&"é', "dropped/MoE", "unrouted/MoE", "load/MoE/0", "load/MoE/1"],
                              events.Tags()["scalars"])
        self.assertEqual([(1, 1), (2, 0.5), (2 ** 33, -7.5)], [(e.step, e.value) for e in events.Scalars("loss/train")])
        self.assertEqual(0.5, events.Scalars("load/MoE/1")[0].value)
        self.assertTrue(math.isnan(events.Scalars('<b>&"é')[0].value))
        with open(f"{self.folder}/metrics.jsonl", encoding="utf-8") as lines:
            times = [json.loads(line)["time"] for line in lines]
        self.assertEqual(times, [e.wall_time for e in events.Scalars("loss/train")])

    def test_npy_files_of_every_type_go_through(self):
        arrays = [numpy.array(3.5), numpy.zeros((0, 2)), numpy.array([True, False])]
        for code in "u1 u2 u4 u8 i1 i2 i4 i8 f2 f4 f8".split():
            limits = code[0] != "f" and numpy.iinfo(code)
            extremes = [limits.min, min(limits.max, 2 ** 63 - 1)] if limits else [-2.5, numpy.inf]
            values = numpy.array(extremes + list(range(22)), code).reshape(2, 3, 4)
            arrays += [values, numpy.asfortranarray(values.astype(">" + code))]
        for i, array in enumerate(arrays):
            numpy.save(f"{self.folder}/{i}.npy", array)
        lua(f"""for i = 0, {len(arrays) - 1} do
                  moe.npy.save("{self.folder}/ours" .. i .. ".npy", moe.npy.load("{self.folder}/" .. i .. ".npy"))
                end""")
        for i, array in enumerate(arrays):
            self.assertEqual(array.tolist(), numpy.load(f"{self.folder}/ours{i}.npy").tolist(), array.dtype)


def declare(library, name, result, *arguments):
    function = getattr(library, name)
    function.restype, function.argtypes = result, arguments
    return function


class DLPack(unittest.TestCase):
    def test_memory_goes_to_the_runtime_and_back_without_a_copy(self):
        moe, python = ctypes.PyDLL(os.environ["MOE_LIBRARY"]), ctypes.pythonapi
        pointer, number, name, anything = ctypes.c_void_p, ctypes.c_int, ctypes.c_char_p, ctypes.py_object
        for dtype in "float32", "int64", "int32", "uint8", "bool":
            array = numpy.arange(12).reshape(3, 4).astype(dtype)
            owners, capsule = sys.getrefcount(array), array[1:, ::2].__dlpack__()
            scope = declare(moe, "moe_scope_open", pointer)()
            given = declare(python, "PyCapsule_GetPointer", pointer, anything, name)(capsule, b"dltensor")
            declare(python, "PyCapsule_SetName", number, anything, name)(capsule, b"used_dltensor")
            tensor = declare(moe, "moe_from_dlpack", pointer, pointer)(given)
            turned = declare(moe, "moe_transpose", pointer, pointer, number, number)(tensor, 0, 1)
            lent = declare(moe, "moe_to_dlpack", pointer, pointer)(turned)
            declare(moe, "moe_scope_close", None, pointer)(scope)

            class Ours:
                def __dlpack__(self, **ignored):
                    return declare(python, "PyCapsule_New", anything, pointer, name, pointer)(lent, b"dltensor", None)

            back = numpy.from_dlpack(Ours())
            self.assertEqual((array[1:, ::2].T.tolist(), array.dtype), (back.tolist(), back.dtype))
            self.assertTrue(numpy.shares_memory(array, back))
            self.assertGreater(sys.getrefcount(array), owners)
            del back
            self.assertEqual(owners, sys.getrefcount(array))


result = unittest.main(exit=False).result
failed = len(result.failures) + len(result.errors)
print(f"{result.testsRun - failed} passed, {failed} failed")
sys.exit(failed > 0)
