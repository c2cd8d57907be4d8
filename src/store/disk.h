/*
 * disk.h
 *	  Failures and plain file operations of the engine.
 */
#ifndef TIPPY_DISK_H
#define TIPPY_DISK_H

#include <stdexcept>
#include <string>
#include <vector>

#include "store/engine.h"

namespace tippy
{

/* Thrown inside the engine, and caught before it reaches LevelDB or C. */
struct Failure : std::runtime_error
{
	Failure(TippyFault fault, const std::string &message) : std::runtime_error(message), fault(fault)
	{
	}

	TippyFault fault;
};

/* "could not ACTION "PATH": " and the text of the error number. */
Failure system_failure(const char *action, const std::string &path, int error);

bool is_out_of_space(int error);
bool ends_with(const std::string &name, const char *suffix);

/* Closes on leaving scope. */
class Descriptor
{
public:
	Descriptor(const std::string &path, int flags);
	Descriptor(const Descriptor &) = delete;
	Descriptor &operator=(const Descriptor &) = delete;
	~Descriptor();

	const int fd;
};

/* A directory.  All its operations throw. */
class Directory
{
public:
	Directory(std::string path, bool durable);

	const std::string &path() const;
	std::string path(const std::string &name) const;
	Directory child(const char *name) const;

	void create() const;
	std::vector<std::string> list() const; /* empty if the directory is missing */
	bool find(const std::string &name, uint64_t *size) const;
	std::string read(const std::string &name) const;

	/* The file appears whole or not at all. */
	void write(const std::string &name, const std::string &contents) const;
	void truncate(const std::string &name, uint64_t size) const;
	void remove(const std::string &name) const;

	/* Without a name, the directory itself. */
	void sync(const std::string &name = ".") const;

private:
	std::string path_;
	bool durable_;
};

} // namespace tippy

#endif /* TIPPY_DISK_H */
