"""The torchvision Faster R-CNN on a cut MobileNetV2 learns boxes in a plain loop."""

import torch
from torch.utils.data import DataLoader
from torchvision.models import mobilenet_v2
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.ops import MultiScaleRoIAlign

SIZE, CLASSES = 96, 4


def scene():
    corners = torch.rand(3, 2) * SIZE / 2
    sides = 16 + torch.rand(3, 2) * (SIZE / 2 - 16)
    boxes = torch.cat([corners, corners + sides], dim=1)
    return torch.rand(3, SIZE, SIZE), {"boxes": boxes, "labels": torch.randint(1, CLASSES, (3,))}


def collate(scenes):
    return tuple(zip(*scenes, strict=True))


def detector():
    backbone = mobilenet_v2().features[:8]
    backbone.out_channels = 64
    return FasterRCNN(
        backbone,
        min_size=SIZE,
        max_size=SIZE,
        rpn_anchor_generator=AnchorGenerator(((16, 32, 48),), ((0.5, 1.0, 2.0),)),
        rpn_pre_nms_top_n_train=200,
        rpn_post_nms_top_n_train=64,
        box_roi_pool=MultiScaleRoIAlign(["0"], output_size=5, sampling_ratio=2),
        box_head=TwoMLPHead(64 * 5 * 5, 256),
        box_predictor=FastRCNNPredictor(256, CLASSES),
        box_batch_size_per_image=32,
    )


def train(fixed, watch):
    model = detector().to(memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.005, momentum=0.9, weight_decay=5e-4)
    warmup = torch.optim.lr_scheduler.LinearLR(optimizer, start_factor=0.001, total_iters=49)
    data = [scene() for _ in range(4 * 50)]
    loader = DataLoader(data, batch_size=4, shuffle=True, collate_fn=collate)

    with watch.plain(model, optimizer) as run:
        for step, (images, targets) in enumerate(run.steps(loader)):
            loss = sum(model(list(images), list(targets)).values())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            warmup.step()
            if step % 10 == 0:
                print(f"step {step}: loss {loss.item():.3f}")
