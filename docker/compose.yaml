# Two regions of two nodes each.  etcd has a member in each region and one at a third site.
name: tippy

x-etcd: &etcd
  build: {context: .., dockerfile: docker/Dockerfile, target: etcd}
  restart: unless-stopped
  networks: [etcd]
  healthcheck:
    test: [CMD, etcdctl, endpoint, health]
    interval: 5s
    start_period: 1m

x-etcd-environment: &etcd-environment
  ETCD_INITIAL_CLUSTER: sg=http://etcd-sg:2380,va=http://etcd-va:2380,third=http://etcd-third:2380
  ETCD_LISTEN_CLIENT_URLS: http://0.0.0.0:2379
  ETCD_LISTEN_PEER_URLS: http://0.0.0.0:2380
  ETCD_AUTO_COMPACTION_RETENTION: 24h

x-node: &node
  build: {context: .., dockerfile: docker/Dockerfile}
  restart: unless-stopped
  networks: [default, etcd]
  shm_size: 256mb
  stop_grace_period: 2m
  environment:
    POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?choose a password for the superuser}
    TIPPY_PEER_PASSWORD: ${TIPPY_PEER_PASSWORD:?choose a password for the nodes to give each other}
  depends_on:
    etcd-sg: {condition: service_healthy}
    etcd-va: {condition: service_healthy}
    etcd-third: {condition: service_healthy}
  # Healthy means that the node is a member, and is up.
  healthcheck:
    test:
      - CMD-SHELL
      - >-
        psql -XAt -h 127.0.0.1 -U postgres
        -c "SELECT state FROM tippy.nodes WHERE node = current_setting('tippy.node')" | grep -x up
    interval: 5s
    start_period: 2m

x-etcd-urls: &etcd-urls --tippy.etcd=http://etcd-sg:2379,http://etcd-va:2379,http://etcd-third:2379

services:
  sg1:
    <<: *node
    command: [*etcd-urls, --tippy.region=singapore, --tippy.node=sg1, "--tippy.advertise=sg1:5432"]
    ports: ["127.0.0.1:5441:5432"]
    volumes: ["sg1:/var/lib/postgresql/data"]

  sg2:
    <<: *node
    command: [*etcd-urls, --tippy.region=singapore, --tippy.node=sg2, "--tippy.advertise=sg2:5432"]
    ports: ["127.0.0.1:5442:5432"]
    volumes: ["sg2:/var/lib/postgresql/data"]

  va1:
    <<: *node
    command: [*etcd-urls, --tippy.region=virginia, --tippy.node=va1, "--tippy.advertise=va1:5432"]
    ports: ["127.0.0.1:5443:5432"]
    volumes: ["va1:/var/lib/postgresql/data"]

  va2:
    <<: *node
    command: [*etcd-urls, --tippy.region=virginia, --tippy.node=va2, "--tippy.advertise=va2:5432"]
    ports: ["127.0.0.1:5444:5432"]
    volumes: ["va2:/var/lib/postgresql/data"]

  etcd-sg:
    <<: *etcd
    environment:
      <<: *etcd-environment
      ETCD_NAME: sg
      ETCD_ADVERTISE_CLIENT_URLS: http://etcd-sg:2379
      ETCD_INITIAL_ADVERTISE_PEER_URLS: http://etcd-sg:2380
    volumes: ["etcd-sg:/var/lib/etcd"]

  etcd-va:
    <<: *etcd
    environment:
      <<: *etcd-environment
      ETCD_NAME: va
      ETCD_ADVERTISE_CLIENT_URLS: http://etcd-va:2379
      ETCD_INITIAL_ADVERTISE_PEER_URLS: http://etcd-va:2380
    volumes: ["etcd-va:/var/lib/etcd"]

  etcd-third:
    <<: *etcd
    environment:
      <<: *etcd-environment
      ETCD_NAME: third
      ETCD_ADVERTISE_CLIENT_URLS: http://etcd-third:2379
      ETCD_INITIAL_ADVERTISE_PEER_URLS: http://etcd-third:2380
    volumes: ["etcd-third:/var/lib/etcd"]

networks:
  etcd: {internal: true}

volumes:
  sg1:
  sg2:
  va1:
  va2:
  etcd-sg:
  etcd-va:
  etcd-third:
