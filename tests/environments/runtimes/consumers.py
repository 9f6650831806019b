"""Each file as its users run it, with inputs and outputs by name. These run in the toolchain's Python."""

import json


def openvino(path, inputs, details):
    import openvino

    model = openvino.Core().compile_model(f"{path}/model.xml", "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return {port.any_name: value for port, value in model(inputs).items()}


def executorch(path, inputs, details):
    import torch
    from executorch.runtime import Runtime

    program = Runtime.get().load_program(path)
    given, made = (
        json.loads(program.load_method(f"{side}_names").execute([])[0]) for side in ("input", "output")
    )
    results = program.load_method("forward").execute([torch.from_numpy(inputs[name]) for name in given])
    return dict(zip(made, results, strict=True))


def ncnn(path, inputs, details):
    import ncnn

    net = ncnn.Net()
    net.opt.use_fp16_storage = net.opt.use_fp16_packed = net.opt.use_fp16_arithmetic = False
    net.load_param(f"{path}/model.param")
    net.load_model(f"{path}/model.bin")
    batch = {
        name: {} if axis is None else {"batch_index": axis} for name, axis in details["batch_axes"].items()
    }
    with net.create_extractor() as extractor:
        for name, array in inputs.items():
            narrow = array.astype(f"{array.dtype.kind}4")
            extractor.input(name, ncnn.Mat(narrow, **batch[name]).clone())
        return {name: extractor.extract(name)[1].numpy(**batch[name]).copy() for name in net.output_names()}


def litert(path, inputs, details):
    from ai_edge_litert.interpreter import Interpreter

    return Interpreter(path).get_signature_runner()(**inputs)
