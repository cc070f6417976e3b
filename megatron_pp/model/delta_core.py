from torch import nn


class DeltaCore(nn.Module):
    pass
