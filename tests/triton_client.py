"""Triton's own client and schema, with JSON on standard input and output. See triton_server.py."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import tritonclient.grpc as triton
from google.protobuf import json_format, text_format
from tritonclient.grpc.model_config_pb2 import ModelConfig
from tritonclient.utils import InferenceServerException, np_to_triton_dtype


def parse(texts):
    configs = [text_format.Parse(text, ModelConfig()) for text in texts]
    return [json_format.MessageToDict(c, preserving_proto_field_name=True) for c in configs]


def infer(request):
    """Each entry of "clients" is the calls of one client, with a connection of its own."""
    model = request["model"]

    def answer(client, call):
        inputs = []
        for name, (dtype, values) in call.items():
            array = np.array(values, dtype)
            inputs.append(triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)))
            inputs[-1].set_data_from_numpy(array)
        try:
            result = client.infer(model, inputs)
        except InferenceServerException as error:
            return str(error)
        return {
            out.name: result.as_numpy(out.name).tolist() for out in result.get_response().outputs
        }

    def answers(calls):
        with triton.InferenceServerClient(request["address"]) as client:
            return [answer(client, call) for call in calls]

    with ThreadPoolExecutor(len(request["clients"])) as pool:
        results = list(pool.map(answers, request["clients"]))
    with triton.InferenceServerClient(request["address"]) as client:
        (statistics,) = client.get_inference_statistics(model).model_stats
    return {"answers": results, "executions": statistics.execution_count}


if __name__ == "__main__":
    json.dump({"parse": parse, "infer": infer}[sys.argv[1]](json.load(sys.stdin)), sys.stdout)
