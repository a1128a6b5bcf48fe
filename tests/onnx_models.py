"""Small ONNX models from text, and ONNX Runtime as their oracle."""

import numpy as np
import onnx
import onnxruntime

import gradloom as gl


def model_of(text, opset=18, domains="", **stored):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}{domains}]>\n{text}')
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in stored.items()
    )
    return model


def runtime(model, *inputs, outputs=None, **feeds):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    encoded = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    session = onnxruntime.InferenceSession(encoded, options)
    feeds |= {value.name: x for value, x in zip(session.get_inputs(), inputs, strict=False)}
    return session.run(outputs, {name: np.asarray(x) for name, x in feeds.items()})


def saved(graph, folder, **options):
    path = folder / "model.onnx"
    gl.onnx.save(graph, path, **options)
    onnx.checker.check_model(path, full_check=True)
    return path
