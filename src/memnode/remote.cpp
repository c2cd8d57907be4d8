/*
 * remote.cpp
 *	  A store on a memory node, behind the interface of engine.h.
 *
 * Writes and points go through the feeder.  All else is a request that the
 * node's engine answers, once it has applied the earlier writes.  Every request
 * may be repeated, and is, until the node has been lost for its timeout.
 */
#include "memnode/custody.h"
#include "memnode/feeder.h"

namespace tippy::memnode
{

namespace
{

/* The two entries at the start of some bytes. */
std::string
copy_range(const char *range)
{
	TippyEntry entry;

	return {range, tippy_entry_read(tippy_entry_read(range, &entry), &entry)};
}

uint32_t
room_in(const TippyEngineBuffer *out)
{
	return std::min(out->capacity - out->size, max_piece);
}

class RemoteEngine final : public TippyEngine
{
public:
	RemoteEngine(const TippyRemoteOptions &remote, const TippyEngineOptions &options)
		: options_(options), local_(options), node_(uninterrupted(remote), Ticket::read(local_.root).store),
		  feeder_(node_, options)
	{
	}

	void write(const char *entries, size_t size) override;
	void get(const char *keys, size_t size, TippyEngineBuffer *out) override;
	bool scan(const char *range, bool with_data, uint32_t limit, TippyEngineBuffer *out) override;
	bool list_tables(uint64_t skip, TippyEngineBuffer *out, uint64_t *generation) override;
	uint64_t generation() const override;
	void measure(const char *ranges, size_t size, TippyEngineBuffer *out) override;
	void sync(uint64_t position) override;
	void release() override;
	void check_files() override;
	uint64_t compact(const char *range) override;
	bool is_compacted(uint64_t ticket) override;
	void check_health() override;
	void count(TippyEngineStats *stats) override;

private:
	static TippyRemoteOptions uninterrupted(TippyRemoteOptions remote);

	std::unique_ptr<Connection> borrow(uint64_t incarnation);
	template <typename Work> void persist(bool settle, Work work);
	template <typename Work> void watch(Work work);
	Answer ask(const Message &request, bool settle, bool *was_settled = nullptr);
	void require(bool condition) const;
	void deliver(const Answer &answer, TippyEngineBuffer *out) const;

	const TippyEngineOptions options_;
	const Points local_;
	const Node node_;
	Feeder feeder_;

	std::mutex mutex_; /* guards these two */
	std::vector<std::unique_ptr<Connection>> idle_;
	std::optional<Failure> local_failure_;

	std::mutex tables_mutex_;
	Answer tables_;

	std::mutex checkpoint_mutex_; /* guards the ticket, the local copy, and this */
	bool may_have_copy_ = true;
};

/* The engine's threads answer to no signal. */
TippyRemoteOptions
RemoteEngine::uninterrupted(TippyRemoteOptions remote)
{
	remote.is_interrupted = nullptr;
	return remote;
}

/* A process that the feeder has not reached yet may lack what the last one had applied. */
std::unique_ptr<Connection>
RemoteEngine::borrow(uint64_t incarnation)
{
	std::unique_ptr<Connection> connection;

	for (std::lock_guard lock(mutex_); !idle_.empty(); idle_.pop_back())
	{
		if (idle_.back()->incarnation == incarnation)
		{
			connection = std::move(idle_.back());
			idle_.pop_back();
			return connection;
		}
	}
	connection = std::make_unique<Connection>(node_, Wait(node_.timeout, [this] { feeder_.check_contact(); }));
	if (connection->incarnation != incarnation)
		throw Failure(TIPPY_FAULT_UNREACHABLE, "it has been restarted");
	return connection;
}

/* Do some work, given the feeder's contact, again and again while the node may only be restarting. */
template <typename Work>
void
RemoteEngine::persist(bool settle, Work work)
{
	for (std::optional<Wait> patience;;)
	{
		Feeder::Contact contact = feeder_.await_contact(settle);

		try
		{
			return work(contact);
		}
		catch (const Failure &failure)
		{
			if (!patience)
				patience.emplace(node_.timeout);
			if (is_transient(failure) && patience->pause())
				continue;
			throw node_.blame(failure);
		}
	}
}

/* An answer may take as long as the node's disk does, provided that the node is alive. */
Answer
RemoteEngine::ask(const Message &request, bool settle, bool *was_settled)
{
	Answer answer;

	persist(settle,
			[&](Feeder::Contact contact)
			{
				std::unique_ptr<Connection> connection = borrow(contact.incarnation);

				answer = connection->call<Answer>(request, Wait(Wait::endless, [this] { feeder_.check_contact(); }));
				if (was_settled != nullptr)
					*was_settled = contact.is_settled;

				std::lock_guard lock(mutex_);

				idle_.push_back(std::move(connection));
			});
	return answer;
}

void
RemoteEngine::require(bool condition) const
{
	if (!condition)
		throw node_.blame(malformed("an answer does not fit its request"));
}

void
RemoteEngine::deliver(const Answer &answer, TippyEngineBuffer *out) const
{
	require(answer.bytes.size() <= out->capacity - out->size);
	out->size += answer.bytes.copy(out->data + out->size, answer.bytes.size());
}

void
RemoteEngine::write(const char *entries, size_t size)
{
	feeder_.write({entries, size});
}

/* What is found is right whenever it was written, so only a miss waits for the batches in flight. */
void
RemoteEngine::get(const char *keys, size_t size, TippyEngineBuffer *out)
{
	Get request = {room_in(out), {keys, size}};
	bool was_settled = false;
	Answer answer = ask(request, false, &was_settled);

	if (count_entries(answer.bytes) > 0 && !was_settled && tippy_has_absent(answer.bytes.data(), answer.bytes.size()))
		answer = ask(request, true);
	require(count_entries(answer.bytes) <= count_entries(request.keys));
	deliver(answer, out);
}

bool
RemoteEngine::scan(const char *range, bool with_data, uint32_t limit, TippyEngineBuffer *out)
{
	Answer answer = ask(Scan{room_in(out), limit, with_data, copy_range(range)}, true);

	require(count_entries(answer.bytes) <= limit);
	deliver(answer, out);
	return answer.number != 0;
}

uint64_t
RemoteEngine::generation() const
{
	return __atomic_load_n(&node_.status->generation, __ATOMIC_RELAXED);
}

bool
RemoteEngine::list_tables(uint64_t skip, TippyEngineBuffer *out, uint64_t *generation)
{
	std::lock_guard lock(tables_mutex_);
	TippyTable table;

	if (tables_.number != this->generation() || tables_.number == 0)
		tables_ = ask(Tables(), false);
	*generation = tables_.number;

	size_t count = tables_.bytes.size() / sizeof(table);

	for (; skip < count && out->size + sizeof(table) <= out->capacity; out->size += sizeof(table))
	{
		memcpy(&table, &tables_.bytes[skip++ * sizeof(table)], sizeof(table));
		require(table.first.length <= TIPPY_ENGINE_KEY_MAX && table.last.length <= TIPPY_ENGINE_KEY_MAX);
		memcpy(out->data + out->size, &table, sizeof(table));
	}
	return skip < count;
}

void
RemoteEngine::measure(const char *ranges, size_t size, TippyEngineBuffer *out)
{
	Answer answer = ask(Measure{{ranges, size}}, true);

	require(answer.bytes.size() == count_entries({ranges, size}) / 2 * sizeof(uint64_t));
	deliver(answer, out);
}

/* Use a connection of its own, and remember for check_health() how that ended. */
template <typename Work>
void
RemoteEngine::watch(Work work)
{
	std::optional<Failure> outcome;

	try
	{
		persist(false,
				[&](Feeder::Contact /* contact */)
				{
					Connection connection(node_, Wait(node_.timeout));

					work(&connection);
				});
	}
	catch (const Failure &failure)
	{
		outcome = failure;
	}

	std::lock_guard lock(mutex_);

	local_failure_ = outcome;
	if (outcome)
		throw Failure(*outcome);
}

/*
 * A base backup copies only the data directory.  So while one runs, the point
 * that its checkpoint waits for is fetched into that, and the backup holds a
 * whole store like that of any other server.
 */
void
RemoteEngine::sync(uint64_t position)
{
	if (position == TIPPY_POSITION_SAME)
		return feeder_.make_point(position);

	std::lock_guard lock(checkpoint_mutex_);

	/* In this order, so that any copy of the node's directory that has the turn has the point. */
	feeder_.make_point(position);
	watch(
		[this](Connection *connection)
		{
			Ticket ticket = Ticket::read(local_.root);

			ticket.restored = 0;
			take_turn(connection, node_, local_.root, ticket);
		});
	if (position != TIPPY_POSITION_ALL && options_.backup_is_running())
	{
		may_have_copy_ = true;
		watch([this](Connection *connection) { download(connection, node_, local_, true); });
	}
}

/* The node releases its own files. */
void
RemoteEngine::release()
{
	std::lock_guard lock(checkpoint_mutex_);

	if (may_have_copy_ && !options_.backup_is_running())
	{
		remove_local_copy(local_);
		may_have_copy_ = false;
	}
}

void
RemoteEngine::check_files()
{
	ask(Check(), false);
}

uint64_t
RemoteEngine::compact(const char *range)
{
	return ask(Compact{copy_range(range)}, true).number;
}

bool
RemoteEngine::is_compacted(uint64_t ticket)
{
	return ask(Compacted{ticket}, false).number != 0;
}

/* An outage is the feeder's to report, since it also sees the end of one. */
void
RemoteEngine::check_health()
{
	feeder_.check_health();

	std::lock_guard lock(mutex_);

	if (local_failure_ && !is_transient(*local_failure_))
		throw Failure(*local_failure_);
}

void
RemoteEngine::count(TippyEngineStats *stats)
{
	Answer answer = ask(Stats(), false);

	require(answer.bytes.size() == sizeof(*stats));
	memcpy(stats, answer.bytes.data(), sizeof(*stats));
}

} // namespace
} // namespace tippy::memnode

TippyEngine *
tippy_remote_open(const TippyRemoteOptions *remote, const TippyEngineOptions *options, TippyEngineError *error)
{
	TippyEngine *engine = nullptr;

	tippy::guard(error, [&] { engine = new tippy::memnode::RemoteEngine(*remote, *options); });
	return engine;
}
