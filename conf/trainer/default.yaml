# Further arguments of the Trainer take a plus: +trainer.gradient_clip_val=1
max_epochs: 12
accelerator: auto
devices: 1
strategy: auto
precision: 32-true
log_every_n_steps: 20
