# From the top of the repository: docker build --file docker/Dockerfile --tag tippy .

FROM debian:bookworm-slim AS package
WORKDIR /usr/src/tippy
COPY debian debian
RUN apt-get update && apt-get build-dep --yes --no-install-recommends ./
COPY Makefile tippy.control README.md ./
COPY test/targets.mk test/
COPY src src
COPY sql sql
COPY docs docs
COPY monitoring monitoring
ARG DEB_BUILD_OPTIONS=noautodbgsym
RUN dpkg-buildpackage --build=binary --no-sign


FROM debian:bookworm-slim AS etcd
RUN apt-get update \
    && apt-get install --yes --no-install-recommends etcd-server etcd-client \
    && rm -rf /var/lib/apt/lists/*
ENV ETCD_DATA_DIR=/var/lib/etcd/data
VOLUME /var/lib/etcd
USER etcd
EXPOSE 2379 2380
CMD ["etcd"]


FROM debian:bookworm-slim
ENV PG_MAJOR=15 PGDATA=/var/lib/postgresql/data LANG=en_US.utf8
ENV PATH=$PATH:/usr/lib/postgresql/$PG_MAJOR/bin

# The user's number, the locale and the paths are the official image's.
RUN --mount=type=bind,from=package,source=/usr/src,target=/mnt \
    groupadd --system --gid=999 postgres \
    && useradd --system --uid=999 --gid=postgres --home-dir=/var/lib/postgresql --shell=/bin/bash postgres \
    && mkdir -p /etc/postgresql-common/createcluster.d /docker-entrypoint-initdb.d \
    && echo 'create_main_cluster = false' >/etc/postgresql-common/createcluster.d/docker.conf \
    && apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        /mnt/postgresql-$PG_MAJOR-tippy_*.deb ca-certificates gosu libnss-wrapper locales xz-utils zstd \
    && rm -rf /var/lib/apt/lists/* /etc/ssl/private/ssl-cert-snakeoil.key \
    && echo 'en_US.UTF-8 UTF-8' >>/etc/locale.gen \
    && locale-gen \
    && echo "include '/etc/postgresql/tippy.conf'" >>/usr/share/postgresql/$PG_MAJOR/postgresql.conf.sample \
    && install --directory --owner=postgres --group=postgres --mode=1777 $PGDATA /var/run/postgresql
COPY docker/tippy.conf /etc/postgresql/
COPY docker/docker-entrypoint.sh /usr/local/bin/

VOLUME /var/lib/postgresql/data
EXPOSE 5432

# A fast shutdown, since other nodes' sessions would hold up a smart one for ever.
STOPSIGNAL SIGINT
ENTRYPOINT ["docker-entrypoint.sh"]
CMD ["postgres"]
