"""GeoNames' cities of 15,000 people or more, from Debian's libtimezonemap-data."""

import math
from pathlib import Path
from typing import NamedTuple

SOURCE = Path("/usr/share/libtimezonemap/ui/cities15000.txt")
CREDIT = "The cities are from GeoNames (https://www.geonames.org), under a Creative Commons Attribution licence."

# Latitude and longitude.
REGIONS = {"singapore": (1.35, 103.82), "virginia": (38.95, -77.45)}


class City(NamedTuple):
    name: str
    country: str
    population: int
    latitude: float
    longitude: float

    def nearer_region(self) -> str:
        def cosine_of_distance(region: str) -> float:
            there, here = math.radians(REGIONS[region][0]), math.radians(self.latitude)
            apart = math.radians(REGIONS[region][1] - self.longitude)
            return math.sin(here) * math.sin(there) + math.cos(here) * math.cos(there) * math.cos(apart)

        return max(REGIONS, key=cosine_of_distance)


def read_cities() -> list[City]:
    with SOURCE.open(encoding="utf-8") as file:
        rows = [line.split("\t") for line in file]
    return [City(row[1], row[8], int(row[14]), float(row[4]), float(row[5])) for row in rows]
