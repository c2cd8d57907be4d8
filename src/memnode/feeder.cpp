/*
 * feeder.cpp
 *	  The asynchronous flush: batches on their way to a memory node.
 */
#include <thread>

#include "memnode/custody.h"
#include "memnode/feeder.h"

namespace tippy::memnode
{

constexpr size_t least_kept = 4 * batch_slots * batch_slot_size;
constexpr Milliseconds longest_pulse{1000};
constexpr Milliseconds first_pause{20};
constexpr Milliseconds longest_pause{500};

static void
publish(uint64_t *shared, uint64_t value)
{
	__atomic_store_n(shared, value, __ATOMIC_RELAXED);
}

Feeder::Feeder(Node node, const TippyEngineOptions &options)
	: node_(std::move(node)), options_(options), most_kept_(std::max(least_kept, 2 * options.write_buffer_size))
{
	std::thread(&Feeder::run, this).detach();
}

template <typename Condition>
void
Feeder::await(Lock *lock, bool needs_writes, Condition condition)
{
	while (!condition())
	{
		if (outage_)
			throw Failure(*outage_);
		if (needs_writes && stuck_)
			throw Failure(*trouble_);
		changed_.wait(*lock);
	}
}

/* The batch that takes so many more bytes. */
Batch *
Feeder::open_batch(size_t size)
{
	if (last_ == closed_ || kept_.back().entries.size() + size > max_batch_entries)
	{
		closed_ = last_;
		kept_.emplace_back().sequence = ++last_;
		bell_.ring();
	}
	return &kept_.back();
}

void
Feeder::write(std::string_view entries)
{
	Lock lock(mutex_);

	await(&lock, true, [this] { return kept_bytes_ < most_kept_; });
	while (!entries.empty())
	{
		TippyEntry entry;
		size_t size = tippy_entry_read(entries.data(), &entry) - entries.data();

		if (size > max_batch_entries)
			throw Failure(TIPPY_FAULT_IO, "a value is too large for a memory node");

		Batch *batch = open_batch(size);

		batch->entries.append(entries.substr(0, size));
		entries.remove_prefix(size);
		kept_bytes_ += size;

		/* So that there is room again before it runs out. */
		if ((bytes_since_point_ += size) >= most_kept_ / 2)
		{
			batch->then_point = true;
			bytes_since_point_ = 0;
		}
	}
}

void
Feeder::make_point(uint64_t position)
{
	Lock lock(mutex_);

	/* A caller that tries again finds its last attempt still waiting. */
	if (kept_.empty() || !kept_.back().then_point || kept_.back().position != position)
	{
		Batch *batch = open_batch(0);

		batch->then_point = true;
		batch->position = position;
		bytes_since_point_ = 0;
	}
	closed_ = last_;
	bell_.ring();
	await(&lock, true, [this, wanted = last_] { return durable_ >= wanted; });
}

Feeder::Contact
Feeder::await_contact(bool settle)
{
	Lock lock(mutex_);
	uint64_t wanted = last_;

	await(&lock, settle, [&] { return incarnation_ && (!settle || applied_ >= wanted); });
	return {*incarnation_, applied_ >= wanted};
}

void
Feeder::check_contact()
{
	Lock lock(mutex_);

	if (outage_)
		throw Failure(*outage_);
}

void
Feeder::check_health()
{
	Lock lock(mutex_);

	if (outage_ || trouble_)
		throw Failure(outage_ ? *outage_ : *trouble_);
}

/* A batch that is still open goes only when nothing is in flight, and grows meanwhile. */
std::optional<Batch>
Feeder::next_to_send()
{
	Lock lock(mutex_);

	if (sent_ == last_ || sent_ - applied_ >= batch_slots || (sent_ == closed_ && sent_ > applied_))
		return std::nullopt;
	closed_ = std::max(closed_, ++sent_);
	return kept_[sent_ - durable_ - 1];
}

void
Feeder::note_progress(const Progress &progress)
{
	Lock lock(mutex_);

	if (progress.applied > sent_ || progress.durable > progress.applied)
		throw malformed("it acknowledges what was never sent");
	applied_ = std::max(applied_, progress.applied);
	point_ = std::max(point_, progress.point);
	for (; durable_ < progress.durable; durable_++)
	{
		kept_bytes_ -= kept_.front().entries.size();
		kept_.pop_front();
	}

	outage_.reset();
	trouble_.reset();
	if (progress.trouble.fault != TIPPY_FAULT_NONE)
		trouble_ = node_.blame(Failure(progress.trouble.fault, progress.trouble.text));
	stuck_ = trouble_ && progress.stuck;

	publish(&node_.status->generation, progress.generation);
	publish(&node_.status->resident_bytes, progress.resident_bytes);
	publish(&node_.status->allowed_bytes, progress.allowed_bytes);
	publish(&node_.status->needed_bytes, progress.needed_bytes);
	publish(&node_.status->is_lost, false);
	heard_ = Clock::now();
	changed_.notify_all();
}

/* Serve one connection, until it fails. */
void
Feeder::feed()
{
	const Milliseconds pulse = std::min(longest_pulse, node_.timeout / 4);
	Connection connection(node_, Wait(node_.timeout));
	Feed request = {Ticket::read(Directory(options_.directory, false)).turns,
					options_.write_buffer_size,
					options_.block_cache_size,
					static_cast<uint32_t>(options_.max_open_files),
					options_.sync,
					point_};

	connection.upgrade(true, Wait(node_.timeout));
	note_progress(connection.call<Progress>(request, Wait(node_.timeout)));
	{
		Lock lock(mutex_);

		incarnation_ = connection.incarnation;
		changed_.notify_all();
	}

	for (Clock::time_point spoke = heard_, asked = heard_;;)
	{
		pollfd ready[] = {{connection.socket.fd, POLLIN, 0}, {bell_.fd, POLLIN, 0}};

		bell_.silence();
		while (std::optional<Message> message = connection.socket.take())
			note_progress(expect<Progress>(std::move(*message)));
		if (asked > heard_ && Clock::now() - asked >= node_.timeout)
			throw silence(node_.timeout);

		/* The state is read after the entries were written, so its clock is above all of theirs. */
		while (std::optional<Batch> batch = next_to_send())
		{
			batch->state.resize(TIPPY_ENGINE_STATE_MAX);
			batch->state.resize(options_.save_state(batch->state.data()));
			connection.transport->write(encode(std::move(*batch)), Wait(node_.timeout));
			count(&node_.status->writes);
		}
		if (Clock::now() - spoke >= pulse)
		{
			connection.socket.send(encode(Pulse()), Wait(node_.timeout));
			spoke = Clock::now();
			asked = asked > heard_ ? asked : spoke;
		}
		poll(ready, std::size(ready), static_cast<int>(pulse.count()));
	}
}

/* Until the timeout has passed, a failure is nobody's concern: the node may only be restarting. */
void
Feeder::run()
{
	for (Milliseconds pause = first_pause;; std::this_thread::sleep_for(pause))
	{
		TippyEngineError error = {};

		guard(&error, [this] { feed(); });

		Lock lock(mutex_);

		pause = incarnation_ ? first_pause : std::min(2 * pause, longest_pause);
		incarnation_.reset();
		sent_ = applied_ = durable_;
		if (Clock::now() - heard_ >= node_.timeout)
		{
			outage_ = node_.blame(Failure(error.fault, error.message));
			publish(&node_.status->is_lost, true);
			changed_.notify_all();
		}
	}
}

} // namespace tippy::memnode
