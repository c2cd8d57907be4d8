# The targets for what is shipped; docs/install.md describes them.

.PHONY: deb test-install test-docker

DEB_DIRECTORY = build/deb

# Debian's tools write beside the source and clean it, so they get a copy.
deb:
	@$(PACKAGES) deb
	rm -rf $(DEB_DIRECTORY)/source
	mkdir -p $(DEB_DIRECTORY)/source
	tar --create --exclude-vcs --exclude=./build --exclude='*.[od]' . | tar --extract --directory=$(DEB_DIRECTORY)/source
	cd $(DEB_DIRECTORY)/source && unset MAKEFLAGS && pg_buildext updatecontrol && dpkg-buildpackage --build=binary --no-sign
	rm -rf $(DEB_DIRECTORY)/source
	@ls $(DEB_DIRECTORY)/*.deb

test-install:
	@$(PACKAGES) test deb install
	@$(PYTEST) test/ship/test_install.py test/ship/test_monitoring.py

COMPOSE = $(CACHE)/compose
BASE_IMAGE = $(CACHE)/bookworm.tar

test-docker: export TMPDIR ?= /tmp
test-docker: $(COMPOSE)/installed $(BASE_IMAGE)
	@$(PACKAGES) test docker
	@COMPOSE='$(COMPOSE)/bin/docker-compose' BASE_IMAGE='$(BASE_IMAGE)' $(PYTEST) test/ship/test_docker.py

$(COMPOSE)/installed:
	micromamba create --quiet --yes --prefix $(@D) --override-channels --channel conda-forge docker-compose
	touch $@

$(BASE_IMAGE):
	@$(PACKAGES) docker
	mkdir -p $(@D)
	mmdebstrap --variant=apt --format=tar --dpkgopt=force-unsafe-io bookworm $@.part
	mv $@.part $@
