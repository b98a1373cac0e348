# Needs the extra [vision]. Downloads to root.
_target_: fitprof.app.data.Cifar10
root: data
batch_size: 128
num_workers: 2
