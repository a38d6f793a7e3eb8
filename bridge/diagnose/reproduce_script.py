"""Shows one failure of an ONNX model. The exit status is 1 if it shows, and 0 if it does not.

Needs numpy and the runtimes that CASE names; to run a TensorRT engine, also cuda-bindings.
"""

import importlib
import sys
from pathlib import Path
from typing import Any

import numpy as np

CASE: dict = {}
HERE = Path(__file__).parent


def run_onnxruntime(side: dict, inputs: dict) -> list:
    import onnxruntime as ort

    print("onnxruntime", ort.__version__, "runs", side["file"])
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = ort.InferenceSession(str(HERE / side["file"]), options, ["CPUExecutionProvider"])
    feed = {
        i.name: inputs[i.name].astype(np.float32) if i.type == "tensor(float)" else inputs[i.name]
        for i in session.get_inputs()
    }
    return session.run(None, feed)


def run_tensorrt(side: dict, inputs: dict) -> list:
    trt = importlib.import_module(side["runtime"])
    print(side["runtime"], trt.__version__, "builds", side["file"])
    logger = trt.Logger(trt.Logger.WARNING)
    trt.init_libnvinfer_plugins(logger, "")
    builder = trt.Builder(logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger)
    if not parser.parse_from_file(str(HERE / side["file"])):
        raise RuntimeError(f"The parser refuses the model: {parser.get_error(0)}")
    config = builder.create_builder_config()
    profile = builder.create_optimization_profile()
    for name, shapes in side["min_opt_max"].items():
        profile.set_shape(name, *shapes)
    config.add_optimization_profile(profile)
    plan = builder.build_serialized_network(network, config)
    if plan is None:
        raise RuntimeError("The builder fails.")
    return run_plan(trt, trt.Runtime(logger), plan, inputs)


def run_plan(trt: Any, runtime: Any, plan: Any, inputs: dict) -> list:
    from cuda.bindings import driver

    def cuda(result: tuple) -> Any:
        if int(result[0]):
            raise RuntimeError(f"CUDA fails with {result[0].name}.")
        return result[-1]

    def numpy_type(name: str) -> Any:
        dtype = engine.get_tensor_dtype(name)
        is_bfloat = dtype == trt.bfloat16
        return importlib.import_module("ml_dtypes").bfloat16 if is_bfloat else trt.nptype(dtype)

    try:
        cuda(driver.cuInit(0))
    except RuntimeError:
        print("The model builds. There is no GPU to run it on.")
        sys.exit(0)
    cuda(driver.cuCtxSetCurrent(cuda(driver.cuDevicePrimaryCtxRetain(0))))
    engine = runtime.deserialize_cuda_engine(plan)
    context = engine and engine.create_execution_context()
    if context is None:
        raise RuntimeError("The engine builds, but gives no execution context.")
    names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
    outputs = [n for n in names if engine.get_tensor_mode(n) == trt.TensorIOMode.OUTPUT]
    host = {n: np.array(inputs[n], numpy_type(n), order="C") for n in names if n not in outputs}
    for name, array in host.items():
        context.set_input_shape(name, array.shape)
    host |= {n: np.zeros(tuple(context.get_tensor_shape(n)), numpy_type(n)) for n in outputs}
    device = {name: cuda(driver.cuMemAlloc(max(a.nbytes, 1))) for name, a in host.items()}
    for name, array in host.items():
        cuda(driver.cuMemcpyHtoD(device[name], array.ctypes.data, array.nbytes))
        context.set_tensor_address(name, int(device[name]))
    stream = cuda(driver.cuStreamCreate(0))
    if not context.execute_async_v3(int(stream)):
        raise RuntimeError("The engine builds, but does not run.")
    cuda(driver.cuStreamSynchronize(stream))
    for name in outputs:
        cuda(driver.cuMemcpyDtoH(host[name].ctypes.data, device[name], host[name].nbytes))
    return [host[name] for name in outputs]


def differs(expected: np.ndarray, actual: np.ndarray) -> bool:
    if expected.shape != actual.shape:
        print("expected shape", expected.shape, "but got", actual.shape)
        return True
    wrong = expected != actual
    is_wrong_overall = False
    if expected.dtype.kind not in "biu":
        expected, actual = expected.astype(np.float64), actual.astype(np.float64)
        # Mask values are left out of the typical magnitude.
        ordinary = expected[np.abs(expected) < 6e4]
        typical = np.sqrt(np.square(ordinary).sum() / max(ordinary.size, 1))
        allowed = CASE["atol"] + CASE["rtol"] * np.maximum(np.abs(expected), typical)
        shares = np.abs(actual - expected) / allowed
        wrong &= ~(shares <= 1) & ~(np.isnan(expected) & np.isnan(actual))
        overall = np.sqrt(np.nansum(np.square(shares)) / max(shares.size, 1)) * CASE["rtol"]
        is_wrong_overall = overall > (CASE["overall"] or np.inf)
        print(f"error as a whole: {overall:.2%}")
    print(f"{wrong.sum()} of {wrong.size} elements are outside the tolerance")
    print("expected", expected[wrong][:8], "\nbut got ", actual[wrong][:8])
    return wrong.sum() > CASE["outliers"] * wrong.size or is_wrong_overall


def fails() -> bool:
    def run(side: dict) -> list:
        runner = run_onnxruntime if side["runtime"] == "onnxruntime" else run_tensorrt
        return runner(side, dict(np.load(HERE / CASE["inputs"])))

    try:
        actual = run(CASE["model"])
    except ImportError:
        raise
    except Exception as error:
        print(error)
        return CASE["reference"] is None
    with np.errstate(all="ignore"):
        return bool(CASE["reference"]) and any(map(differs, run(CASE["reference"]), actual))


if __name__ == "__main__":
    has_failed = fails()
    print("FAILURE REPRODUCED" if has_failed else "The failure did not show.")
    sys.exit(int(has_failed))
