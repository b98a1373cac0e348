# Needs the extra [vision].
_target_: fitprof.app.models.Classifier
network: resnet18
num_classes: null  # taken from the data
lr: 0.001
