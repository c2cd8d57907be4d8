EXTENSION = tippy
EXTVERSION = $(shell sed -n "s/^default_version = '\(.*\)'/\1/p" tippy.control)

MODULE_big = tippy
C_SOURCES = $(sort $(wildcard src/*.c src/*/*.c src/route/*/*.c))
CXX_SOURCES = $(filter-out $(UNUSED_TRANSPORT),$(sort $(wildcard src/*/*.cpp)))
OBJS = $(C_SOURCES:.c=.o) $(CXX_SOURCES:.cpp=.o)

include src/memnode/memnode.mk

# The install script is the files of sql/, in the order of their names.
SQL_PARTS = $(sort $(wildcard sql/[0-9]*.sql))
DATA_built = tippy--$(EXTVERSION).sql

# What ALTER EXTENSION UPDATE runs to bring a database from one release to the next.
DATA = $(wildcard sql/tippy--*--*.sql)

PG_CPPFLAGS = -Isrc -I$(includedir) -MMD -MP
PG_CXXFLAGS = -std=c++17
SHLIB_LINK = -lpq -lleveldb -lsnappy -llz4 -lcurl -ljansson -lpcre2-8 $(MEMNODE_LIBS) -lstdc++ -pthread
# Every statement passes many small hooks, whose calls to each other then need no PLT.
SHLIB_LINK += -Wl,-Bsymbolic-functions
EXTRA_CLEAN = $(OBJS:.o=.d) $(DAEMON_OBJS) $(DAEMON_OBJS:.o=.d) $(UNUSED_TRANSPORT:.cpp=.[od]) build

ifdef SANITIZE
PG_CFLAGS += -fsanitize=$(SANITIZE)
PG_CXXFLAGS += -fsanitize=$(SANITIZE)
endif

# Only for "make test-unfenced": such a build loses commits.
ifeq ($(FENCING),off)
PG_CFLAGS += -DTIPPY_NO_FENCING
endif

# SERVER names one of the servers that the development targets can fetch.
CACHE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/tippy
PG_CONFIG ?= $(if $(SERVER),$(CACHE)/server-$(SERVER)/bin/)pg_config
PGXS := $(wildcard $(shell $(PG_CONFIG) --pgxs 2>/dev/null))

ifdef PGXS
override with_llvm = no
# PGXS names its dependency files without their directories, so they would collide.
override autodepend =
# The tests' own modules call into the library, whose symbols PGXS 16 and later would hide.
override CFLAGS_SL_MODULE =
include $(PGXS)
-include $(OBJS:.o=.d) $(DAEMON_OBJS:.o=.d)

# A server from conda-forge names a compiler that it does not bring, with flags that are newer than Debian's.
ifneq ($(findstring -conda-,$(CC)),)
ifeq ($(shell command -v $(CC)),)
CC = gcc
CXX = g++
override CFLAGS := $(filter-out -Wmissing-variable-declarations,$(CFLAGS))
override CXXFLAGS := $(filter-out -fexcess-precision=standard,$(CXXFLAGS))
endif
endif
else
all install:
	$(error PGXS was not found through "$(PG_CONFIG)": install PostgreSQL's server headers, or set PG_CONFIG)
endif

$(DATA_built): $(SQL_PARTS)
	cat $^ > $@

src/memnode/daemon/main.o: tippy.control

tippy-memnode: $(DAEMON_OBJS) $(REMOTE_OBJS) $(ENGINE_OBJS)
	$(LINK_PROGRAM)

# Objects that were built for another server, or with other flags, are stale.
BUILD_FLAGS = $(includedir_server) $(CC) $(CFLAGS) $(CXXFLAGS)$(if $(filter yes,$(RDMA)),, without RDMA)
$(OBJS) $(DAEMON_OBJS): build/flags
build/flags: FORCE
	@mkdir -p build
	@echo '$(BUILD_FLAGS)' | cmp -s - $@ || echo '$(BUILD_FLAGS)' > $@
.PHONY: FORCE

include test/targets.mk
