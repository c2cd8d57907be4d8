"""The users, whom they follow, and what they have tweeted."""

import datetime
import random
from collections.abc import Iterator
from dataclasses import dataclass
from uuid import UUID

USERS = 10_000
ACTIVE = 1_000
MOST_FOLLOWERS, LEAST_FOLLOWERS = 500, 5
TWEETS_EACH = 10
TWEET_BYTES = 140
PAGE = 50

# Authors who have tweeted nothing yet, by their number of followers.
FOLLOWER_COUNTS = (1, 10, 100, 1_000, 10_000)

Tweet = tuple[UUID, UUID, datetime.datetime, str]


@dataclass
class Graph:
    """Of the users' keys, the first belong to those that FOLLOWER_COUNTS describes, and the next to the active."""

    users: list[UUID]

    def __post_init__(self) -> None:
        self.random = random.Random(1)
        self.probes = dict(zip(FOLLOWER_COUNTS, self.users, strict=False))
        self.active = self.users[len(self.probes) :][:ACTIVE]
        self.followers = {author: self.users[-count:] for count, author in self.probes.items()}
        for rank, author in enumerate(self.active, 1):
            self.followers[author] = self.random.sample(self.active, max(MOST_FOLLOWERS // rank, LEAST_FOLLOWERS))

        start = datetime.datetime.now(datetime.UTC) - datetime.timedelta(days=1)
        authors = self.random.sample(self.active * TWEETS_EACH, ACTIVE * TWEETS_EACH)
        self.tweets: list[Tweet] = [
            (author, UUID(int=number), start + datetime.timedelta(seconds=number), self.body())
            for number, author in enumerate(authors)
        ]

    def body(self) -> str:
        return self.random.randbytes(TWEET_BYTES // 2).hex()

    def follows(self) -> Iterator[tuple[UUID, UUID]]:
        return ((follower, author) for author, followers in self.followers.items() for follower in followers)
