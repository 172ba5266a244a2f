#include "harness_link.h"

enum { DATA = 1, AGAIN = 2, RESET = 3, FRESH = 4, FROM_HOST = 0x10 };
enum { HEADER = 5, CHECK = 4, MAX_FRAME = HEADER + 2048 + CHECK };
enum { PAYLOAD = 1024, WINDOW = 4 * PAYLOAD }; /* Smaller than the host's, which shrink if lost. */
enum { DISGUISE = 0xC0, LONGEST_RUN = 254 };
#define CRC_OF_A_SOUND_FRAME 0xDEBB20E3u /* Any data followed by its own CRC gives this. */

static const struct harness_board *board;
static bool connected; /* Not after a restart, when the host's positions mean nothing here. */

static struct {
    uint8_t bytes[256], added, taken; /* The indices wrap with the ring. */
} ring;

static struct {
    uint8_t bytes[MAX_FRAME];
    uint32_t length, crc;
    uint8_t run; /* The bytes left in this COBS block. */
    bool zero_follows;
} frame;

static struct {
    uint16_t expected, gap; /* `gap` is the last position seen since asking for a resend. */
    bool asked, owed;
} in;

static struct {
    uint16_t start;                   /* Where the reply begins in the stream. */
    uint32_t length, sent, confirmed; /* Offsets in the reply. */
    uint32_t payload;                 /* The length of that of the frame being sent. */
    uint8_t ends[HEADER + CHECK];     /* The rest of that frame. Its payload is never copied. */
} out;

uint32_t harness_crc(uint32_t crc, uint8_t byte)
{
    static const uint32_t of_nibble[16] = {
        0x00000000, 0x1DB71064, 0x3B6E20C8, 0x26D930AC, 0x76DC4190, 0x6B6B51F4,
        0x4DB26158, 0x5005713C, 0xEDB88320, 0xF00F9344, 0xD6D6A3E8, 0xCB61B38C,
        0x9B64C2B0, 0x86D3D2D4, 0xA00AE278, 0xBDBDF21C,
    };
    crc ^= byte;
    crc = crc >> 4 ^ of_nibble[crc & 15];
    return crc >> 4 ^ of_nibble[crc & 15];
}

void harness_link_listen(void)
{
    int byte;
    while ((uint8_t)(ring.added + 1) != ring.taken && (byte = board->receive()) >= 0)
        ring.bytes[ring.added++] = (uint8_t)byte;
}

static void emit(uint32_t byte)
{
    board->send((uint8_t)(byte ^ DISGUISE));
    harness_link_listen();
}

static uint8_t outgoing(uint32_t at)
{
    harness_link_listen();
    if (at < HEADER)
        return out.ends[at];
    if (at < HEADER + out.payload)
        return harness_reply_byte(out.sent + at - HEADER);
    return out.ends[at - out.payload];
}

static void emit_stuffed(uint32_t length)
{
    for (uint32_t at = 0; at <= length;) {
        uint32_t run = 0;
        while (run < LONGEST_RUN && at + run < length && outgoing(at + run))
            run++;
        emit(run + 1);
        for (uint32_t i = 0; i < run; i++)
            emit(outgoing(at++));
        at += run < LONGEST_RUN;
    }
}

static void send_frame(uint8_t kind, uint32_t payload)
{
    uint32_t crc = HARNESS_CRC_START;
    out.payload = payload;
    out.ends[0] = kind;
    harness_put(out.ends + 1, 2, out.start + out.sent);
    harness_put(out.ends + 3, 2, in.expected);
    for (uint32_t i = 0; i < HEADER + payload; i++)
        crc = harness_crc(crc, outgoing(i));
    harness_put(out.ends + HEADER, CHECK, ~crc);
    emit(0);
    emit_stuffed(HEADER + payload + CHECK);
    emit(0);
    out.sent += payload;
    in.owed = false;
}

static void ask_again(uint16_t position)
{
    in.asked = true;
    in.gap = position;
    send_frame(AGAIN, 0);
}

static void accept(uint16_t position, const uint8_t *payload, uint32_t length)
{
    int32_t behind = (int16_t)(in.expected - position);
    if (behind < 0) {
        /* Frames that were already on their way are no reason to ask twice. */
        if (!in.asked || (length && (int16_t)(position - in.gap) <= 0))
            ask_again(position);
        in.gap = position;
        return;
    }
    for (uint32_t i = (uint32_t)behind; i < length; i++) {
        in.asked = false;
        in.expected++;
        harness_on_byte(payload[i]);
        harness_link_listen();
    }
    in.owed |= length > 0;
}

static void confirm(uint16_t expected)
{
    uint16_t count = (uint16_t)(expected - out.start - out.confirmed);
    if (count <= WINDOW + PAYLOAD && count <= out.length - out.confirmed)
        out.confirmed += count;
    if (out.sent < out.confirmed)
        out.sent = out.confirmed;
}

static void restart(void)
{
    harness_on_reset();
    in.expected = out.start = 0;
    out.length = out.sent = out.confirmed = 0;
    in.asked = false;
    connected = true;
    send_frame(FRESH, 0);
}

static void take_frame(void)
{
    uint8_t kind = frame.bytes[0] ^ FROM_HOST;
    if (frame.length < HEADER + CHECK || frame.length > MAX_FRAME || frame.run ||
        frame.crc != CRC_OF_A_SOUND_FRAME) {
        if (connected && !in.asked)
            ask_again(in.expected);
    } else if (kind == RESET) {
        restart();
    } else if (kind != DATA && kind != AGAIN) {
        /* An echo of our own. */
    } else if (!connected) {
        send_frame(RESET, 0);
    } else {
        confirm((uint16_t)harness_get(frame.bytes + 3, 2));
        if (kind == AGAIN)
            out.sent = out.confirmed;
        accept((uint16_t)harness_get(frame.bytes + 1, 2), frame.bytes + HEADER,
               frame.length - HEADER - CHECK);
    }
}

static void append(uint8_t byte)
{
    if (frame.length < MAX_FRAME)
        frame.bytes[frame.length] = byte;
    frame.length += frame.length <= MAX_FRAME;
    frame.crc = harness_crc(frame.crc, byte);
}

static void unstuff(uint8_t byte)
{
    if (!byte) {
        if (frame.length)
            take_frame();
        frame.length = frame.run = 0;
        frame.zero_follows = false;
        frame.crc = HARNESS_CRC_START;
    } else if (frame.run) {
        frame.run--;
        append(byte);
    } else {
        if (frame.zero_follows)
            append(0);
        frame.run = byte - 1;
        frame.zero_follows = frame.run < LONGEST_RUN;
    }
}

void harness_link_open(const struct harness_board *opened)
{
    board = opened;
    send_frame(RESET, 0); /* The boot is over, so the host may speak. */
}

bool harness_link_step(void)
{
    uint32_t unsent = out.length - out.sent;
    harness_link_listen();
    if (ring.taken != ring.added)
        unstuff(ring.bytes[ring.taken++] ^ DISGUISE);
    else if (unsent && out.sent - out.confirmed < WINDOW)
        send_frame(DATA, unsent < PAYLOAD ? unsent : PAYLOAD);
    else if (in.owed)
        send_frame(DATA, 0);
    else
        return false;
    return true;
}

void harness_link_reply(uint32_t length)
{
    out.start = (uint16_t)(out.start + out.length);
    out.length = length;
    out.sent = out.confirmed = 0;
}

static void print(const char *text)
{
    while (*text)
        board->send((uint8_t)*text++);
}

void harness_report_fault(const char *name, uint32_t address)
{
    if (!board)
        return;
    board->send(DISGUISE); /* Ends any frame that the fault cut short. */
    print(name);
    print(" at 0x");
    for (int shift = 28; shift >= 0; shift -= 4)
        board->send((uint8_t)"0123456789abcdef"[address >> shift & 15]);
    print("\n");
    send_frame(RESET, 0);
}
