# The memory node's daemon, and the choice of its transports.  Included before PGXS.

# RDMA=no builds without libibverbs and librdmacm even where they are installed.
RDMA ?= $(shell cc $(CPPFLAGS) -E -include rdma/rdma_cma.h -xc /dev/null >/dev/null 2>&1 && echo yes || echo no)
RDMA := $(RDMA)
UNUSED_TRANSPORT = src/memnode/$(if $(filter yes,$(RDMA)),noverbs,verbs).cpp
MEMNODE_LIBS = -lcrypto $(if $(filter yes,$(RDMA)),-lrdmacm -libverbs)

# What of the library knows nothing of PostgreSQL, and so can be linked into a program.
ENGINE_OBJS = $(filter src/store/%,$(CXX_SOURCES:.cpp=.o)) src/store/crc.o
REMOTE_OBJS = $(filter src/memnode/%,$(CXX_SOURCES:.cpp=.o))
DAEMON_OBJS = $(patsubst %.cpp,%.o,$(sort $(wildcard src/memnode/daemon/*.cpp)))
LINK_PROGRAM = $(CXX) $(CXXFLAGS) -o $@ $(filter %.o,$^) $(LDFLAGS) $(LDFLAGS_EX) -L$(pkglibdir) -lpgport \
	-lleveldb -lsnappy $(MEMNODE_LIBS) -pthread

%/memnode/daemon/main.o: override CPPFLAGS += -DTIPPY_VERSION='"$(EXTVERSION)"'

SCRIPTS_built = tippy-memnode
