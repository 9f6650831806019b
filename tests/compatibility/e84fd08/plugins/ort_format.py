import io
from contextlib import contextmanager

from weightsmith.plugin import RuntimeFormat


class OrtFormat(RuntimeFormat):
    suffix = ".ort"
    honours = frozenset({"dynamic"})

    def libraries(self):
        return ("onnx", "onnxruntime")

    def export(self, graph, path, tools):
        import onnxruntime
        import torch

        names, model = [port.name for port in graph.inputs], io.BytesIO()
        torch.onnx.export(
            graph.module,
            graph.example,
            model,
            dynamo=False,
            input_names=names,
            output_names=[port.name for port in graph.outputs],
            dynamic_axes=dict(zip(names, graph.dynamic_axes(), strict=True)),
        )
        options = onnxruntime.SessionOptions()
        # The higher levels tune the graph to this machine's CPU.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath = str(path)
        options.add_session_config_entry("session.save_model_format", "ORT")
        onnxruntime.InferenceSession(model.getvalue(), options)

    @contextmanager
    def load(self, path, tools):
        import onnxruntime

        session = onnxruntime.InferenceSession(path)
        yield lambda inputs: session.run(None, {name: tensor.numpy() for name, tensor in inputs.items()})
