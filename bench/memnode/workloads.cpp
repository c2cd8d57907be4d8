/*
 * workloads.cpp
 *	  fillrandom, readrandom and readwhilewriting, with 20-byte keys and 400-byte values.
 *
 * Usage: memnode-bench ROWS READS THREADS DIRECTORY [MEMORY_NODE]
 *
 * Each call puts or gets one value, and every value that is read is checked.
 * Each workload prints a line: its name, operations and seconds, and then the
 * reads, requests and bytes that it added to the traffic with the node.
 */
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <future>
#include <iostream>
#include <numeric>
#include <random>

#include "stores.h"

namespace
{

constexpr size_t key_size = 20;
constexpr size_t value_size = 400;
constexpr size_t distinct_values = 10007;

/* The keys of each kind lie between those of the others. */
enum Kind
{
	FILLED,
	MISSING,
	ADDED,
	KINDS
};

class Workloads
{
public:
	Workloads(Store *store, size_t rows, size_t reads, size_t threads);
	void run();

private:
	std::string key(size_t row, Kind kind) const;
	std::string_view value(size_t row) const;
	void get(const Store::Reader &reader, size_t row, Kind kind) const;
	void read_random(size_t count, Kind kind);
	template <typename Work> void in_threads(Work work) const;
	template <typename Work> void measure(const char *name, size_t operations, Work work) const;

	Store *const store_;
	const size_t reads_;
	const size_t threads_;
	std::mt19937_64 random_{1};
	std::vector<size_t> order_;
	std::string values_;
	std::vector<Store::Reader> readers_;
};

/* Half of each value compresses. */
Workloads::Workloads(Store *store, size_t rows, size_t reads, size_t threads)
	: store_(store), reads_(reads), threads_(threads), order_(rows)
{
	std::iota(order_.begin(), order_.end(), 0);
	std::shuffle(order_.begin(), order_.end(), random_);
	for (size_t i = 0; i < distinct_values * value_size; i++)
		values_.push_back(i % value_size < value_size / 2 ? static_cast<char>(random_()) : 'x');
}

std::string
Workloads::key(size_t row, Kind kind) const
{
	std::string digits = std::to_string(row * KINDS + kind);

	return std::string(key_size - digits.size(), '0') + digits;
}

std::string_view
Workloads::value(size_t row) const
{
	return std::string_view(values_).substr(row % distinct_values * value_size, value_size);
}

void
Workloads::get(const Store::Reader &reader, size_t row, Kind kind) const
{
	thread_local std::string found;

	if (reader(key(row, kind), &found) ? kind != FILLED || found != value(row) : kind == FILLED)
		throw std::runtime_error("key " + key(row, kind) + " has the wrong value");
}

template <typename Work>
void
Workloads::in_threads(Work work) const
{
	std::vector<std::future<void>> running;

	for (size_t thread = 0; thread < threads_; thread++)
		running.push_back(std::async(std::launch::async, work, thread));
	for (auto &each : running)
		each.get();
}

void
Workloads::read_random(size_t count, Kind kind)
{
	in_threads(
		[&, seed = random_()](size_t thread)
		{
			std::mt19937_64 random(seed + thread);

			for (size_t i = thread; i < count; i += threads_)
				get(readers_[thread], random() % order_.size(), kind);
		});
}

template <typename Work>
void
Workloads::measure(const char *name, size_t operations, Work work) const
{
	const TippyRemoteStatus &now = store_->status;
	TippyRemoteStatus before = now;
	auto start = std::chrono::steady_clock::now();

	work();

	std::chrono::duration<double> took = std::chrono::steady_clock::now() - start;

	std::cout << name << ' ' << operations << ' ' << took.count() << ' ' << now.reads - before.reads << ' '
			  << now.requests - before.requests << ' '
			  << now.bytes_sent + now.bytes_received - before.bytes_sent - before.bytes_received << std::endl;
}

void
Workloads::run()
{
	const size_t rows = order_.size();
	std::atomic<bool> reading{true};

	measure("fillrandom", rows,
			[&]
			{
				in_threads(
					[&](size_t thread)
					{
						for (size_t i = thread; i < rows; i += threads_)
							store_->put(key(order_[i], FILLED), value(order_[i]));
					});
				store_->drain();
			});
	measure("compaction", rows, [&] { store_->rest(); });

	/* Connect, and fill the caches of indexes and filters. */
	for (size_t thread = 0; thread < threads_; thread++)
		readers_.push_back(store_->reader());
	read_random(reads_ / 10, FILLED);

	measure("readrandom", reads_, [&] { read_random(reads_, FILLED); });
	measure("readmissing", reads_ / 4, [&] { read_random(reads_ / 4, MISSING); });
	for (bool forward : {true, false})
		measure(forward ? "forward" : "backward", reads_,
				[&]
				{
					for (size_t i = 0; i < reads_; i++)
						get(readers_[0], forward ? i % rows : rows - 1 - i % rows, FILLED);
				});

	auto writer = std::async(std::launch::async,
							 [&]
							 {
								 for (size_t i = 0; reading; i++)
									 store_->put(key(order_[i % rows], ADDED), value(order_[i % rows]));
							 });
	std::shared_ptr<void> stop_writer(nullptr, [&](void * /* nothing */) { reading = false; });

	measure("readwhilewriting", reads_, [&] { read_random(reads_, FILLED); });
	reading = false;
	writer.get();
}

} // namespace

/* Neither store is closed, since an engine never is. */
int
main(int count, char **arguments)
{
	try
	{
		if (count != 5 && count != 6)
			throw std::invalid_argument("usage: memnode-bench ROWS READS THREADS DIRECTORY [MEMORY_NODE]");

		Store *store =
			(count == 5 ? open_leveldb(arguments[4]) : open_memory_node(arguments[4], arguments[5])).release();

		Workloads(store, std::stoul(arguments[1]), std::stoul(arguments[2]), std::stoul(arguments[3])).run();
		_exit(EXIT_SUCCESS);
	}
	catch (const std::exception &exception)
	{
		std::cerr << exception.what() << std::endl;
		_exit(EXIT_FAILURE);
	}
}
