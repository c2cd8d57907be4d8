EXTENSION = tippy
EXTVERSION = $(shell sed -n "s/^default_version = '\(.*\)'/\1/p" tippy.control)

MODULE_big = tippy
C_SOURCES = $(sort $(wildcard src/*.c src/*/*.c))
CXX_SOURCES = $(sort $(wildcard src/*/*.cpp))
OBJS = $(C_SOURCES:.c=.o) $(CXX_SOURCES:.cpp=.o)

# The install script is the files of sql/, in the order of their names.
SQL_PARTS = $(sort $(wildcard sql/[0-9]*.sql))
DATA_built = tippy--$(EXTVERSION).sql

PG_CPPFLAGS = -Isrc -I$(includedir)
PG_CXXFLAGS = -std=c++17
SHLIB_LINK = -lpq -lleveldb -llz4 -lcurl -ljansson -lstdc++ -pthread

PG_CONFIG ?= pg_config
override with_llvm = no
override autodepend = yes
PGXS := $(shell $(PG_CONFIG) --pgxs)
include $(PGXS)

$(DATA_built): $(SQL_PARTS)
	cat $^ > $@
