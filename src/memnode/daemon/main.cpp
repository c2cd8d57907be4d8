/*
 * main.cpp
 *	  tippy-memnode: its options, its directory and its log.
 */
#include <fcntl.h>
#include <getopt.h>
#include <sys/file.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <csignal>
#include <tuple>

#include "memnode/daemon/daemon.h"
#include "memnode/secret.h"

namespace tippy::memnode
{

constexpr uint64_t megabyte = uint64_t{1024} * 1024;
constexpr uint64_t least_memory = 16 * megabyte;

/* For the processes of a daemon that was killed to follow it. */
constexpr Milliseconds lock_timeout{2000};

static const char *const usage =
	"tippy-memnode holds the LevelDB tables of tippy servers in memory.\n"
	"\n"
	"Usage: tippy-memnode --dir DIR [OPTION]...\n"
	"\n"
	"  --dir DIR                where the stores are written through to\n"
	"  --listen HOST:PORT       default 127.0.0.1:7432\n"
	"  --secret-file FILE       the shared secret; required off loopback\n"
	"  --memory SIZE            limit for all stores, such as 512MB or 64GB; default half of the machine's\n"
	"  --memory-per-store SIZE  limit for each store; default that for all\n"
	"  --tcp                    use TCP even where there is an RDMA device\n"
	"  --version\n"
	"  --help\n";

void
log(const std::string &text)
{
	time_t now = time(nullptr);
	tm parts = {};
	char stamp[32] = "";

	(void) strftime(stamp, sizeof(stamp), "%F %T UTC", gmtime_r(&now, &parts));
	(void) fprintf(stderr, "%s [%d] %s\n", stamp, getpid(), text.c_str());
}

std::string
megabytes(uint64_t bytes)
{
	return std::to_string((bytes + megabyte / 2) / megabyte) + " MB";
}

static uint64_t
parse_size(const char *option, const std::string &text)
{
	static const std::map<std::string, int> shifts = {{"kB", 10}, {"MB", 20}, {"GB", 30}, {"TB", 40}};
	size_t digits = std::min(text.find_first_not_of("0123456789"), text.size());
	auto unit = shifts.find(text.substr(digits));

	if (digits == 0 || digits > 12 || unit == shifts.end() || std::stoull(text) >> (56 - unit->second) != 0)
		throw std::invalid_argument(std::string(option) + " takes a number and kB, MB, GB or TB, not \"" + text + "\"");

	uint64_t size = std::stoull(text) << unit->second;

	if (size < least_memory)
		throw std::invalid_argument(std::string(option) + " must be at least " + megabytes(least_memory));
	return size;
}

/* Returns nothing after --help or --version. */
static std::optional<Settings>
parse_options(int count, char **arguments)
{
	static const option options[] = {{"dir", required_argument, nullptr, 'd'},
									 {"listen", required_argument, nullptr, 'l'},
									 {"secret-file", required_argument, nullptr, 's'},
									 {"memory", required_argument, nullptr, 'm'},
									 {"memory-per-store", required_argument, nullptr, 'p'},
									 {"tcp", no_argument, nullptr, 't'},
									 {"version", no_argument, nullptr, 'v'},
									 {"help", no_argument, nullptr, 'h'},
									 {}};
	std::string listen = "127.0.0.1:7432";
	Settings settings;

	settings.memory = static_cast<uint64_t>(sysconf(_SC_PHYS_PAGES)) * sysconf(_SC_PAGESIZE) / 2;
	settings.memory_per_store = UINT64_MAX;
	for (int letter = 0; (letter = getopt_long(count, arguments, "", options, nullptr)) != -1;)
	{
		switch (letter)
		{
			case 'd':
				settings.directory = optarg;
				break;
			case 'l':
				listen = optarg;
				break;
			case 's':
				settings.secret = read_secret(optarg);
				break;
			case 'm':
				settings.memory = parse_size("--memory", optarg);
				break;
			case 'p':
				settings.memory_per_store = parse_size("--memory-per-store", optarg);
				break;
			case 't':
				settings.tcp_only = true;
				break;
			case 'v':
				(void) puts("tippy-memnode " TIPPY_VERSION);
				return std::nullopt;
			case 'h':
				(void) fputs(usage, stdout);
				return std::nullopt;
			default:
				throw std::invalid_argument("try --help");
		}
	}
	if (optind < count)
		throw std::invalid_argument(std::string("unexpected argument \"") + arguments[optind] + "\"; try --help");
	if (settings.directory.empty())
		throw std::invalid_argument("--dir is missing; try --help");
	settings.addresses = Address::resolve(listen);
	for (const Address &address : settings.addresses)
		if (!address.is_loopback() && settings.secret.empty())
			throw std::invalid_argument("listening on " + listen + ", off loopback, needs --secret-file");
	settings.memory_per_store = std::min(settings.memory_per_store, settings.memory);
	return settings;
}

/* The stores' processes inherit the lock, so it lasts until the last of them has ended. */
static void
lock_directory(const Descriptor &directory, const std::string &path)
{
	for (Wait wait(lock_timeout); flock(directory.fd, LOCK_EX | LOCK_NB) != 0;)
	{
		if (errno != EWOULDBLOCK)
			throw system_failure("lock directory", path, errno);
		if (!wait.pause())
			throw std::runtime_error("directory \"" + path + "\" is in use by another tippy-memnode");
	}
}

static void
raise_limit(int resource)
{
	rlimit limit = {};

	if (getrlimit(resource, &limit) == 0)
	{
		limit.rlim_cur = limit.rlim_max;
		setrlimit(resource, &limit);
	}
}

static void
run(const Settings &settings)
{
	umask(S_IRWXG | S_IRWXO);
	std::ignore = signal(SIGPIPE, SIG_IGN);
	raise_limit(RLIMIT_NOFILE);
	raise_limit(RLIMIT_MEMLOCK);
	Directory(settings.directory, true).create();

	Descriptor directory(settings.directory, O_RDONLY | O_DIRECTORY);

	lock_directory(directory, settings.directory);
	if (access(settings.directory.c_str(), W_OK) != 0 || fchdir(directory.fd) != 0)
		throw system_failure("use directory", settings.directory, errno);
	if (std::optional<Assignment> assignment = run_gate(settings))
		run_store(settings, *assignment);
}

} // namespace tippy::memnode

int
main(int count, char **arguments)
{
	try
	{
		if (auto settings = tippy::memnode::parse_options(count, arguments))
			tippy::memnode::run(*settings);
		return EXIT_SUCCESS;
	}
	catch (const std::exception &exception)
	{
		(void) fprintf(stderr, "tippy-memnode: %s\n", exception.what());
		return EXIT_FAILURE;
	}
}
