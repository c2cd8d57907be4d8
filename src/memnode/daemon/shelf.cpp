/*
 * shelf.cpp
 *	  A store's tables in memory, within the node's limits.
 */
#include <algorithm>

#include "memnode/daemon/shelf.h"
#include "memnode/pieces.h"

namespace tippy::memnode
{

constexpr Milliseconds grace{2000};

/* A large store comes into use bit by bit. */
constexpr uint64_t most_loaded_at_once = uint64_t{256} * 1024 * 1024;

constexpr size_t tables_per_listing = 1024;

static uint64_t
allowed(uint64_t limit)
{
	return limit - limit / 8;
}

Account::Account(const Settings &settings, const Assignment &assignment)
	: settings_(settings), ledger_(assignment.ledger), line_(&ledger_->lines[assignment.line])
{
}

uint64_t
Account::total(std::atomic<uint64_t> Ledger::Line::*column) const
{
	uint64_t sum = 0;

	for (const Ledger::Line &line : ledger_->lines)
		sum += line.*column;
	return sum;
}

/* Of two that take the last room at once, at least one sees the other. */
bool
Account::take(uint64_t bytes) const
{
	/* A hopeless attempt must not look like an excess to the others. */
	if (total(&Ledger::Line::used) + bytes > settings_.memory)
		return false;
	if ((line_->used += bytes) <= settings_.memory_per_store && total(&Ledger::Line::used) <= settings_.memory)
		return true;
	give_back(bytes);
	return false;
}

void
Account::give_back(uint64_t bytes) const
{
	line_->used -= bytes;
}

bool
Account::take_for_buffers(uint64_t bytes) const
{
	line_->buffers = bytes;
	line_->used += bytes;
	if (total(&Ledger::Line::buffers) <= settings_.memory)
		return true;
	give_back_buffers();
	return false;
}

void
Account::give_back_buffers() const
{
	give_back(line_->buffers.exchange(0));
}

uint64_t
Account::excess() const
{
	return std::max(total(&Ledger::Line::used), settings_.memory) - settings_.memory;
}

void
Account::set_needed(uint64_t bytes) const
{
	line_->needed = bytes;
}

void
Account::report(Progress *progress) const
{
	uint64_t mine = line_->needed;
	uint64_t all = total(&Ledger::Line::needed);
	bool own_is_nearer = allowed(settings_.memory_per_store) + all < allowed(settings_.memory) + mine;

	progress->needed_bytes = own_is_nearer ? mine : all;
	progress->allowed_bytes = allowed(own_is_nearer ? settings_.memory_per_store : settings_.memory);
}

Failure
Account::no_room(const char *for_what) const
{
	return {TIPPY_FAULT_MEMORY, std::string("it has no room for ") + for_what + " within --memory (" +
									megabytes(settings_.memory) + ") and --memory-per-store (" +
									megabytes(settings_.memory_per_store) + ")"};
}

Shelf::Shelf(TippyEngine *engine, Directory files, const Account &account, uint64_t overhead, uint64_t incarnation)
	: engine_(engine), files_(std::move(files)), account_(account), overhead_(overhead), incarnation_(incarnation),
	  current_(std::make_shared<Edition>(Edition{incarnation, {}, {}}))
{
}

/* A list that changes while it is read is read again next time, and does no harm meanwhile. */
void
Shelf::list_tables()
{
	uint64_t needed = overhead_;
	uint64_t before = tippy_engine_generation(engine_);
	uint64_t generation = 0;
	std::vector<TippyTable> tables;

	for (bool more = true; more;)
	{
		size_t skip = tables.size();

		tables.resize(skip + tables_per_listing);

		TippyEngineBuffer out = {reinterpret_cast<char *>(&tables[skip]), 0, tables_per_listing * sizeof(TippyTable)};

		succeed([&](auto *error) { return tippy_engine_tables(engine_, skip, &out, &generation, &more, error); });
		tables.resize(skip + out.size / sizeof(TippyTable));
	}
	for (TippyTable &table : tables)
	{
		table.address = incarnation_;
		needed += table.size;
	}
	account_.set_needed(needed);
	in_use_ = std::move(tables);
	listed_generation_ = before;
}

/* A table that is gone was compacted away, and one that cannot be read is for the engine to report. */
std::shared_ptr<Region>
Shelf::load(const TippyTable &table)
{
	std::unique_ptr<Region> region;
	TippyEngineError error;
	char name[32];
	auto fill = [&]
	{
		region = std::make_unique<Region>(table.size);
		read_piece(files_.path(name), 0, table.size, region->data);
	};
	auto release = [this, size = table.size](Region *done)
	{
		delete done;
		account_.give_back(size);
		resident_ -= size;
	};

	(void) snprintf(name, sizeof(name), "%06llu.ldb", static_cast<unsigned long long>(table.number));
	if (!account_.take(table.size))
		return nullptr;
	resident_ += table.size;
	if (guard(&error, fill))
		return {region.release(), release};
	release(region.release());
	return nullptr;
}

bool
Shelf::tend()
{
	std::shared_ptr<const Edition> last = current();
	bool listed = listed_generation_ != tippy_engine_generation(engine_);
	uint64_t excess = account_.excess();

	recall_loans();
	if (listed)
		list_tables();
	else if (last->tables.size() == in_use_.size() && excess == 0)
		return false;

	auto next = std::make_shared<Edition>(Edition{last->generation + 1, {}, {}});
	uint64_t loaded = 0;

	for (const TippyTable &table : in_use_)
	{
		auto known = last->regions.find(table.number);
		std::shared_ptr<Region> region;

		if (known != last->regions.end() && excess > 0)
			excess -= std::min(excess, table.size);
		else if (known != last->regions.end())
			region = known->second;
		else if (loaded < most_loaded_at_once && (region = load(table)))
			loaded += table.size;
		if (region)
		{
			next->tables.push_back(table);
			next->regions[table.number] = region;
		}
	}
	if (next->regions == last->regions)
		return false;
	publish(next);
	return true;
}

void
Shelf::publish(std::shared_ptr<const Edition> edition)
{
	std::lock_guard lock(mutex_);
	auto is_obsolete = [&](const auto &region) { return edition->regions.count(region.first) == 0; };

	for (auto &[reader, loan] : loans_)
		if (loan.due == Loan().due &&
			std::any_of(loan.edition->regions.begin(), loan.edition->regions.end(), is_obsolete))
			loan.due = Clock::now() + grace;
	current_ = std::move(edition);
}

void
Shelf::recall_loans()
{
	std::lock_guard lock(mutex_);

	for (const auto &[reader, loan] : loans_)
		if (loan.due < Clock::now())
			reader->cut();
}

std::shared_ptr<const Edition>
Shelf::current()
{
	std::lock_guard lock(mutex_);

	return current_;
}

std::shared_ptr<const Edition>
Shelf::lend(const Socket *reader)
{
	std::lock_guard lock(mutex_);

	loans_[reader] = {current_};
	return current_;
}

void
Shelf::leave(const Socket *reader)
{
	std::lock_guard lock(mutex_);

	loans_.erase(reader);
}

uint64_t
Shelf::resident_bytes() const
{
	return resident_;
}

} // namespace tippy::memnode
