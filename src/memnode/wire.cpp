/*
 * wire.cpp
 *	  Encode and decode messages.  All that the other side sends passes through here.
 */
#include <algorithm>

#include "memnode/wire.h"

namespace tippy::memnode
{

Failure
malformed(const std::string &what)
{
	return {TIPPY_FAULT_UNREACHABLE, "malformed message: " + what};
}

namespace
{

constexpr size_t max_file_name = 40;

void
require(bool condition, const char *otherwise)
{
	if (!condition)
		throw malformed(otherwise);
}

class Encoder
{
public:
	template <typename Field> void put(Field &field)
	{
		if constexpr (std::is_enum_v<Field>)
			frame.push_back(static_cast<char>(field));
		else if constexpr (std::is_integral_v<Field>)
			frame.append(reinterpret_cast<const char *>(&field), sizeof(field));
		else
			std::apply([&](auto &...part) { (put(part), ...); }, field.fields());
	}

	void put(std::string &text)
	{
		put_count(text.size());
		frame += text;
	}

	template <typename Element> void put(std::vector<Element> &list)
	{
		put_count(list.size());
		for (Element &element : list)
			put(element);
	}

	std::string frame = std::string(frame_header, '\0');

private:
	void put_count(uint32_t count)
	{
		put(count);
	}
};

class Decoder
{
public:
	template <typename Field> void get(Field &field)
	{
		if constexpr (std::is_integral_v<Field>)
			memcpy(&field, take(sizeof(field)).data(), sizeof(field));
		else
			std::apply([&](auto &...part) { (get(part), ...); }, field.fields());
	}

	void get(bool &flag)
	{
		flag = get_byte(1) != 0;
	}

	void get(TippyFault &fault)
	{
		fault = static_cast<TippyFault>(get_byte(TIPPY_FAULT_LAST));
	}

	void get(std::string &text)
	{
		text = take(get_count());
	}

	/* The list grows only as its elements turn up, whatever the count says. */
	template <typename Element> void get(std::vector<Element> &list)
	{
		for (uint32_t count = get_count(); count > 0; count--)
			get(list.emplace_back());
	}

	uint8_t get_byte(size_t most)
	{
		auto byte = static_cast<uint8_t>(take(1)[0]);

		require(byte <= most, "a field is out of range");
		return byte;
	}

	std::string_view rest;

private:
	std::string_view take(size_t size)
	{
		require(size <= rest.size(), "it is cut short");

		std::string_view taken = rest.substr(0, size);

		rest.remove_prefix(size);
		return taken;
	}

	uint32_t get_count()
	{
		uint32_t count = 0;

		get(count);
		return count;
	}
};

template <size_t... Type>
Message
empty_message(size_t type, std::index_sequence<Type...> /* all */)
{
	Message message;

	((type == Type ? (void) message.emplace<Type>() : (void) 0), ...);
	return message;
}

/* Call "visit" for each entry of a run, and count them. */
template <typename Visit>
size_t
walk_entries(std::string_view entries, Visit visit)
{
	size_t count = 0;

	for (TippyEntry entry; !entries.empty(); count++)
	{
		uint32_t length = 0;

		require(entries.size() >= TIPPY_ENTRY_HEADER, "an entry is cut short");
		memcpy(&length, entries.data() + 1, sizeof(length));
		entry = {nullptr, nullptr, static_cast<uint8_t>(entries[0]), length};
		require(tippy_entry_size(&entry) <= entries.size(), "an entry is cut short");
		visit(entry);
		entries.remove_prefix(tippy_entry_size(&entry));
	}
	return count;
}

/* Only LevelDB's own names, so that none leads out of the store. */
void
check_name(std::string_view name)
{
	auto is_number = [](std::string_view text)
	{ return !text.empty() && text.find_first_not_of("0123456789") == text.npos; };
	size_t dot = name.find('.');
	bool known = dot == name.npos ?
					 name.substr(0, 9) == "MANIFEST-" && is_number(name.substr(9)) :
					 is_number(name.substr(0, dot)) && (name.substr(dot) == ".ldb" || name.substr(dot) == ".log");

	require(known && name.size() <= max_file_name, "it names no file of LevelDB's");
}

void
check_state(const std::string &state)
{
	require(!state.empty() && state.size() <= TIPPY_ENGINE_STATE_MAX, "a state is of the wrong size");
}

/* What the types of the fields do not say. */
struct Checker
{
	void operator()(const Refusal &refusal) const
	{
		require(refusal.fault != TIPPY_FAULT_NONE, "a refusal has no cause");
	}

	void operator()(const Hello &hello) const
	{
		require(is_token(hello.store) && is_token(hello.nonce), "a token is not hexadecimal");
	}

	void operator()(const Offer &offer) const
	{
		require(is_token(offer.password), "a token is not hexadecimal");
	}

	void operator()(const Turns &turns) const
	{
		require(is_token(turns.last) && is_token(turns.next), "a token is not hexadecimal");
	}

	void operator()(const Claim &claim) const
	{
		(*this)(claim.turns);
		check_state(claim.first_state);
	}

	void operator()(const Feed &feed) const
	{
		(*this)(feed.turns);
	}

	void operator()(const Listing &listing) const
	{
		require(listing.number > 0, "a point has no number");
		check_state(listing.state);
		for (const ListedFile &file : listing.files)
			check_name(file.name);
	}

	void operator()(const Fetch &fetch) const
	{
		check_name(fetch.name);
		require(fetch.size <= max_piece && fetch.offset <= INT64_MAX, "it asks for too much");
	}

	void operator()(const Put &put) const
	{
		check_name(put.name);
	}

	void operator()(const Batch &batch) const
	{
		check_state(batch.state);
		require(batch.entries.size() <= max_batch_entries, "a batch is too large");
		walk_entries(batch.entries, [](const TippyEntry &entry)
					 { require(entry.key_length >= TIPPY_SPACE_PREFIX, "a key is too short"); });
	}

	void operator()(const Read &read) const
	{
		require(read.size <= max_piece, "it asks for too much");
	}

	void operator()(const Get &get) const
	{
		require(get.capacity <= max_piece, "it asks for too much");
		count_entries(get.keys);
	}

	void operator()(const Scan &scan) const
	{
		require(scan.capacity <= max_piece, "it asks for too much");
		require(count_entries(scan.range) == 2, "a range has not two ends");
	}

	void operator()(const Measure &measure) const
	{
		require(count_entries(measure.ranges) % 2 == 0, "a range has not two ends");
	}

	void operator()(const Compact &compact) const
	{
		require(count_entries(compact.range) == 2, "a range has not two ends");
	}

	template <typename Other> void operator()(const Other & /* message */) const
	{
	}
};

} // namespace

bool
is_token(std::string_view text)
{
	return text.size() == token_length && text.find_first_not_of("0123456789abcdef") == text.npos;
}

size_t
count_entries(std::string_view entries)
{
	return walk_entries(entries, [](const TippyEntry & /* entry */) {});
}

std::string
encode(Message message)
{
	Encoder encoder;
	std::string &frame = encoder.frame;

	frame.push_back(static_cast<char>(message.index()));
	std::visit([&](auto &content) { encoder.put(content); }, message);

	uint32_t size = frame.size() - frame_header;
	uint32_t header[] = {size, tippy_extend_crc(0, frame.data() + frame_header, size)};

	memcpy(frame.data(), header, sizeof(header));
	return std::move(frame);
}

size_t
frame_size(const char *header, size_t most)
{
	uint32_t size = 0;

	memcpy(&size, header, sizeof(size));
	require(size > 0 && frame_header + size <= most, "it is of the wrong size");
	return frame_header + size;
}

Message
decode(std::string_view frame)
{
	constexpr size_t types = std::variant_size_v<Message>;
	uint32_t crc = 0;

	require(frame.size() >= frame_header && frame_size(frame.data(), frame.size()) == frame.size(),
			"it is of the wrong size");
	memcpy(&crc, frame.data() + sizeof(uint32_t), sizeof(crc));
	frame.remove_prefix(frame_header);
	require(crc == tippy_extend_crc(0, frame.data(), frame.size()), "checksum mismatch");

	Decoder decoder{frame};
	Message message = empty_message(decoder.get_byte(types - 1), std::make_index_sequence<types>());

	std::visit([&](auto &content) { decoder.get(content); }, message);
	require(decoder.rest.empty(), "it is too long");
	std::visit(Checker(), message);
	return message;
}

} // namespace tippy::memnode
