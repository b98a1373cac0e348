_target_: fitprof.app.models.Classifier
network: lenet
num_classes: null  # taken from the data
lr: 0.003
