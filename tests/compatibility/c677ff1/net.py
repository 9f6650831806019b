from collections import OrderedDict

from torch import nn


def make():
    block = nn.Sequential(OrderedDict(Conv2d=nn.Conv2d(1, 4, 3), norm=nn.BatchNorm2d(4), relu=nn.ReLU()))
    return nn.Sequential(OrderedDict(block=block, flatten=nn.Flatten(), head=nn.Linear(16, 3)))
