"""ResNet-18 (He et al., 2015) with pretrained ImageNet weights. It needs `pip install huggingface_hub`.

python examples/resnet18.py [IMAGE.npy]    # an array of shape (height, width, 3), from 0 to 255
"""

import sys

import numpy as np
from huggingface_hub import hf_hub_download

import gradloom as gl
from gradloom import nn

IMAGENET_MEAN, IMAGENET_DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


class Block(nn.Module):
    def __init__(self, inputs, outputs):
        stride = outputs // inputs
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.downsample = nn.Sequential()
        if stride > 1:
            self.downsample.extend(
                [nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)]
            )

    def forward(self, x):
        y = nn.relu(self.bn1(self.conv1(x)))
        return nn.relu(self.bn2(self.conv2(y)) + self.downsample(x))


class ResNet18(nn.Module):
    def __init__(self, classes=1000):
        self.conv1 = nn.Conv2d(3, 64, 7, stride=2, padding=3, bias=False)
        self.bn1 = nn.BatchNorm2d(64)
        self.layer1 = nn.Sequential(Block(64, 64), Block(64, 64))
        self.layer2 = nn.Sequential(Block(64, 128), Block(128, 128))
        self.layer3 = nn.Sequential(Block(128, 256), Block(256, 256))
        self.layer4 = nn.Sequential(Block(256, 512), Block(512, 512))
        self.fc = nn.Linear(512, classes)

    def forward(self, images):
        x = nn.max_pool2d(nn.relu(self.bn1(self.conv1(images))), 3, stride=2, padding=1)
        return self.fc(self.layer4(self.layer3(self.layer2(self.layer1(x)))).mean((2, 3)))


def pretrained():
    model = ResNet18()
    model.load_state_dict(gl.load(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    return model


if __name__ == "__main__":
    pixels = np.load(sys.argv[1]) if sys.argv[1:] else np.random.default_rng(0).uniform(0, 255, (224, 224, 3))
    image = gl.asarray((pixels / 255 - IMAGENET_MEAN) / IMAGENET_DEVIATION, gl.float32).permute(2, 0, 1)
    logits = gl.predict(pretrained(), nn.interpolate(image[None], (224, 224), mode="bilinear"))
    chances = np.asarray(nn.softmax(logits[0]))
    for index in np.argsort(-chances)[:5]:
        print(f"ImageNet class {index}: {chances[index]:.1%}")
