"""The demo, run as a user runs it."""

import os
import re
import signal
import subprocess

import psutil

from demo.cities import read_cities
from harness import REPOSITORY, wait_until
from harness.processes import is_alive


def test_the_demo_stays_up_for_psql_and_leaves_nothing_behind(cleanup):
    # Tests that a shell runs in the background inherit an ignored Ctrl-C.
    command = ["env", "--default-signal=INT", "make", "-s", "demo", "KEEP=1"]
    demo = subprocess.Popen(command, cwd=REPOSITORY, stdout=subprocess.PIPE, text=True, start_new_session=True)
    cleanup.callback(lambda: demo.poll() is None and os.killpg(demo.pid, signal.SIGKILL))
    output = ""
    for line in demo.stdout:
        output += line
        if line.startswith("The logs are in"):
            break
    print(output)

    cities = read_cities()
    assert len(cities) == 23461
    for region in ("singapore", "virginia"):
        homed = re.findall(rf"^ {region} +\| \w+ +\| +(\d+)$", output, re.MULTILINE)
        assert sum(map(int, homed)) == sum(city.nearer_region() == region for city in cities)

    # The demo deletes one city, and adds one person to another.
    [boston] = [city for city in cities if (city.name, city.country) == ("Boston", "US")]
    expected = f"{len(cities) - 1}|{sum(city.population for city in cities) - boston.population + 1}\n"
    clients = re.findall(r"^(psql .*?) +#", output, re.MULTILINE)
    query = ["-XAtc", "SELECT count(*), sum(population) FROM cities"]
    assert [subprocess.check_output(client.split() + query, text=True) for client in clients] == [expected] * 4

    started = psutil.Process(demo.pid).children(recursive=True)
    directory = re.search(r"The logs are in (.*)\.", output).group(1)
    os.killpg(demo.pid, signal.SIGINT)
    demo.communicate()
    wait_until(lambda: not any(map(is_alive, started)) and not os.path.exists(directory), "the demo to clean up")
