# Needs the extra [vision].
_target_: fitprof.app.models.Classifier
network: densenet121
num_classes: null  # taken from the data
lr: 0.001
