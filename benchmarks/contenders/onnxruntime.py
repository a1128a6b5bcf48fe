import onnxruntime

from benchmarks.workloads import THREADS, minilm_inputs

VERSION = onnxruntime.__version__


def minilm():
    (path, feeds), options = minilm_inputs(), onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    session = onnxruntime.InferenceSession(path, options)
    return lambda: session.run(None, feeds)[0]
