# For task=plan. Each setting of the job may be a list: 'plan.gpu=[A100,H100]'
gpu: H100-SXM-80GB
checkpointing: false
pipeline_parallel: 1
master_weights: false
quantize: null
devices: null  # these six are the trainer's, unless they are given
strategy: null
precision: null
accumulation: null
tensor_parallel: null
offload: null
global_batch: null
samples: null  # the data set's size for each of trainer.max_epochs, unless it is given
tokens: null
price_per_hour: null
block: null
