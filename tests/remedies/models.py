"""Small image models, built the way the usual libraries build theirs."""

import torch
from torch import nn
from torch.nn import functional


def convolution(inputs, outputs):
    return [
        nn.Conv2d(inputs, outputs, 3, padding=1, bias=False),
        nn.BatchNorm2d(outputs),
        nn.ReLU(inplace=True),
    ]


def flat_net(depth, width):
    layers = [layer for index in range(depth) for layer in convolution(width if index else 3, width)]
    return nn.Sequential(*layers, nn.Conv2d(width, 1, 1))


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.conv1, self.bn1, self.relu = convolution(width, width)
        self.conv2, self.bn2, _ = convolution(width, width)

    def forward(self, x):
        out = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        out += x
        return self.relu(out)


def residual_net(depth, width):
    body = nn.Sequential(*(Residual(width) for _ in range(depth)))
    return nn.Sequential(nn.Sequential(*convolution(3, width)), body, nn.Conv2d(width, 1, 1))


class DoubleConv(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.layers = nn.Sequential(*convolution(inputs, outputs), *convolution(outputs, outputs))

    def forward(self, x):
        return self.layers(x)


class UNet(nn.Module):
    def __init__(self, width, levels=3):
        super().__init__()
        widths = [width * 2**level for level in range(levels)]
        self.down = nn.ModuleList(map(DoubleConv, [3, *widths], widths))
        self.bottom = DoubleConv(widths[-1], 2 * widths[-1])
        self.widen = nn.ModuleList(nn.ConvTranspose2d(2 * w, w, 2, stride=2) for w in reversed(widths))
        self.up = nn.ModuleList(DoubleConv(2 * w, w) for w in reversed(widths))
        self.head = nn.Conv2d(width, 1, 1)

    def forward(self, x):
        skips = []
        for down in self.down:
            skips.append(down(x))
            x = functional.max_pool2d(skips[-1], 2)
        x = self.bottom(x)
        for widen, up in zip(self.widen, self.up, strict=True):
            x = up(torch.cat([skips.pop(), widen(x)], dim=1))
        return self.head(x)


class Separable(nn.Module):
    """A depthwise convolution, then a pointwise one, as in MobileNet and ConvNeXt."""

    def __init__(self, width):
        super().__init__()
        self.depthwise = nn.Conv2d(width, width, 3, padding=1, groups=width)
        self.norm = nn.BatchNorm2d(width)
        self.pointwise = nn.Conv2d(width, width, 1)

    def forward(self, x):
        return x + self.pointwise(functional.gelu(self.norm(self.depthwise(x))))


def separable_net(depth, width):
    blocks = (Separable(width) for _ in range(depth))
    return nn.Sequential(nn.Conv2d(3, width, 1), *blocks, nn.Conv2d(width, 1, 1))
