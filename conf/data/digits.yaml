# scikit-learn's handwritten digits, which need no download.
_target_: fitprof.app.data.Digits
batch_size: 32
num_workers: 0
