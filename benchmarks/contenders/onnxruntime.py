import onnxruntime

from benchmarks.workloads import THREADS, decoded, decoder_path, minilm_inputs

VERSION = onnxruntime.__version__


def _session(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    return onnxruntime.InferenceSession(path, options)


def minilm():
    path, feeds = minilm_inputs()
    session = _session(path)
    return lambda: session.run(None, feeds)[0]


def decoding():
    session = _session(decoder_path())
    names = [given.name for given in session.get_inputs()]
    return lambda: decoded(lambda *inputs: session.run(None, dict(zip(names, inputs, strict=True))))
