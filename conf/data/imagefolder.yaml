# Needs the extra [vision]. root holds a folder for each class, or train/ and val/ that do.
_target_: fitprof.app.data.ImageFolder
root: ???
image_size: 224
batch_size: 32
num_workers: 2
