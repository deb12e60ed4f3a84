"""`ray:<name>`: any device as a pool of Ray actors. Ray itself is imported only when one is opened."""

from aionn.devices.ray.device import RayDevice, from_name

__all__ = ["RayDevice", "from_name"]
