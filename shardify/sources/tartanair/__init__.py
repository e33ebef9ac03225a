"""TartanAir v1 and v2: zips as downloaded, extracted folders, or something between.

A scene is one camera of one trajectory. Each of its fields lies in another folder, or another zip;
a zip holds that folder of many trajectories.
"""

from shardify.sources.tartanair.release import TartanAir

__all__ = ["TartanAir"]
