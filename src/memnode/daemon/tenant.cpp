/*
 * tenant.cpp
 *	  The process of one store: who may have it, opening it, and its main loop.
 */
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <thread>

#include "memnode/daemon/tenant.h"
#include "memnode/pieces.h"
#include "memnode/secret.h"

namespace tippy::memnode
{

static const char *const turn_name = "turn";

constexpr int max_sessions = 4096;
constexpr Milliseconds tend_interval{100};

/* A store that nobody is connected to gives back its memory. */
constexpr Milliseconds linger{5000};

/* A writer that still speaks so long after a claim is no server that has just crashed. */
constexpr Milliseconds last_words{1500};

constexpr uint64_t least_write_buffer = uint64_t{1024} * 1024;

/* Only what readers leave to the engine passes through it. */
constexpr uint64_t most_block_cache = uint64_t{8} * 1024 * 1024;

/* A false positive costs a trip over the network, for any of half a dozen runs of tables. */
constexpr int bloom_bits = 14;

static std::atomic<int> pins{0};

Pin::Pin()
{
	pins++;
}

Pin::~Pin()
{
	pins--;
}

OpenStore::OpenStore(TippyEngine *engine, const Points &points, const Account &account, uint64_t overhead,
					 uint64_t incarnation)
	: engine(engine), shelf(engine, points.leveldb, account, overhead, incarnation), intake(engine, points)
{
}

Tenant::Tenant(const Settings &settings, const Assignment &assignment)
	: settings(settings), name(assignment.store), incarnation(random_number()), account(settings, assignment),
	  options_(), unclaimed_(assignment.is_new)
{
	Directory home(".", true);
	uint64_t size = 0;

	bloom_bits_per_key = bloom_bits;
	options_.directory = "tippy";
	options_.sync = true;
	options_.crc = tippy_extend_crc;
	options_.backup_is_running = [] { return pins > 0; };
	options_.save_state = save_state;

	if (unclaimed_)
		Directory(name, true).create();
	if (chdir(name.c_str()) != 0)
		throw system_failure("enter directory", name, errno);
	if (unclaimed_)
		Points(options_).create();
	else if (home.find(turn_name, &size))
		turn_ = home.read(turn_name).substr(0, token_length);
}

void
Tenant::log(const std::string &text) const
{
	memnode::log("store " + name + ": " + text);
}

void
Tenant::check_turn(const Turns &turns) const
{
	if (!is_same(turn_, turns.last) && !is_same(turn_, turns.next))
		throw Failure(TIPPY_FAULT_REFUSED, "store " + name +
											   " is not of the same moment as this data directory: one of them is an "
											   "older copy, or another copy of the data directory has used the store");
}

void
Tenant::set_turn(const std::string &turn)
{
	if (turn == turn_)
		return;
	Directory(".", options_.sync).write(turn_name, turn + "\n");
	turn_ = turn;
	unclaimed_ = false;
}

void
Tenant::turn(const Turns &turns)
{
	std::lock_guard lock(mutex_);

	check_turn(turns);
	set_turn(turns.next);
}

void
Tenant::check_unclaimed() const
{
	if (!unclaimed_)
		throw Failure(TIPPY_FAULT_REFUSED, "store " + name + " exists already");
}

void
Tenant::put(const Put &piece)
{
	std::lock_guard lock(mutex_);
	Progress room;

	check_unclaimed();
	account.set_needed(imported_bytes_ + piece.bytes.size());
	account.report(&room);
	if (room.needed_bytes > room.allowed_bytes)
	{
		account.set_needed(0);
		throw account.no_room("this store");
	}
	append_piece(Points(options_).leveldb.path(piece.name), piece.bytes);
	imported_bytes_ += piece.bytes.size();
}

void
Tenant::import(const Listing &listing)
{
	std::lock_guard lock(mutex_);

	check_unclaimed();
	write_listing(Points(options_), listing, false);
}

std::string
Tenant::recover()
{
	char state[TIPPY_ENGINE_STATE_MAX];
	TippyEngineBuffer saved = {state, 0, sizeof(state)};

	succeed([&](auto *error) { return tippy_engine_recover(&options_, false, 0, &saved, error); });
	set_state({state, saved.size});
	return {state, saved.size};
}

void
Tenant::await_end_of_writer() const
{
	OpenStore *store = open_;
	Clock::time_point start = Clock::now();

	while (std::optional<Clock::time_point> heard = store != nullptr ? store->intake.heard() : std::nullopt)
	{
		if (*heard > start + last_words)
			throw Failure(TIPPY_FAULT_REFUSED, "store " + name + " is in use by another copy of this data directory");
		std::this_thread::sleep_for(Milliseconds(10));
	}
}

std::string
Tenant::claim(const Claim &claim)
{
	std::unique_lock lock(mutex_);

	if (!unclaimed_)
		check_turn(claim.turns);
	if (open_ != nullptr)
	{
		lock.unlock();
		await_end_of_writer();
		quit();
	}

	options_.sync = claim.sync;
	options_.salvage = claim.salvage;
	set_state(claim.first_state);

	std::string state = recover();

	set_turn(claim.turns.next);
	return state;
}

void
Tenant::quit()
{
	std::error_code ignored;

	mutex_.lock();
	if (unclaimed_)
		std::filesystem::remove_all(std::filesystem::current_path(ignored), ignored);
	_exit(EXIT_SUCCESS);
}

Listing
Tenant::newest()
{
	std::lock_guard lock(mutex_);

	return to_listing(Points(options_).newest());
}

std::string
Tenant::fetch(const Fetch &piece) const
{
	std::string bytes(piece.size, '\0');

	read_piece(std::string(options_.directory) + "/leveldb/" + piece.name, piece.offset, piece.size, bytes.data());
	return bytes;
}

/* Keep the shelf in step with LevelDB, and tell the writer. */
static void
run_librarian(const Tenant *tenant, OpenStore *store)
{
	for (bool was_full = false;; std::this_thread::sleep_for(tend_interval))
	{
		TippyEngineError error;
		Progress room;
		bool changed = false;

		guard(&error, [&] { changed = store->shelf.tend(); });
		tenant->account.report(&room);

		bool full = room.needed_bytes >= room.allowed_bytes;

		if (full != was_full)
			tenant->log(full ? "full: " + megabytes(room.needed_bytes) +
								   " are needed, and new values are taken up to " + megabytes(room.allowed_bytes) :
							   "has room again");
		if (changed || full != was_full)
			store->intake.announce();
		was_full = full;
	}
}

void
Tenant::open(const Feed &request)
{
	uint64_t share = settings.memory_per_store / 16;

	options_.sync = request.sync;
	options_.salvage = false;
	options_.write_buffer_size = std::clamp(request.write_buffer_size, least_write_buffer, share);
	options_.block_cache_size = std::min({request.block_cache_size, most_block_cache, share});
	options_.max_open_files = static_cast<int>(std::min<uint32_t>(request.max_open_files, INT16_MAX));

	uint64_t overhead = 2 * options_.write_buffer_size + options_.block_cache_size + batch_slots * batch_slot_size;
	TippyEngine *engine = nullptr;

	recover();
	if (Points(options_).newest().number < request.least_point)
		throw Failure(TIPPY_FAULT_REFUSED,
					  "its directory is older than what it has acknowledged; put the right one back, "
					  "or restart the server to recover from the WAL");
	if (!account.take_for_buffers(overhead))
		throw account.no_room("another store");
	try
	{
		succeed([&](auto *error) { return (engine = tippy_engine_open(&options_, error)) != nullptr; });
	}
	catch (const Failure &)
	{
		account.give_back_buffers();
		throw;
	}
	open_ = new OpenStore(engine, Points(options_), account, overhead, incarnation);
	std::thread(run_librarian, this, open_.load()).detach();
}

OpenStore *
Tenant::feed(const Feed &request, Writer *writer)
{
	std::lock_guard lock(mutex_);

	check_turn(request.turns);
	if (open_ == nullptr)
		open(request);
	open_store()->intake.attach(writer);
	return open_;
}

OpenStore *
Tenant::open_store() const
{
	if (open_ == nullptr)
		throw Failure(TIPPY_FAULT_UNREACHABLE, "store " + name + " is not open yet");
	return open_;
}

void
run_store(const Settings &settings, const Assignment &assignment)
{
	Tenant tenant(settings, assignment);
	std::atomic<int> sessions{0};
	std::atomic<Clock::time_point> last_seen{Clock::now()};

	while (sessions > 0 || Clock::now() - last_seen.load() < linger)
	{
		pollfd ready = {assignment.channel, POLLIN, 0};
		int descriptor = poll(&ready, 1, linger.count() / 2) > 0 ? receive_descriptor(ready.fd) : -1;
		TippyEngineError error;
		auto serve = [&, descriptor]
		{
			run_session(&tenant, descriptor);
			last_seen = Clock::now();
			sessions--;
		};

		if (descriptor >= 0 && (++sessions > max_sessions || !guard(&error, [&] { std::thread(serve).detach(); })))
		{
			tenant.log("refused a connection: there are too many");
			close(descriptor);
			sessions--;
		}
	}
	tenant.quit();
}

} // namespace tippy::memnode
