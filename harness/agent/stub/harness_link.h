/* A stream that loses nothing, made of the frames in docs/wire.md. Private to the stub. */
#ifndef HARNESS_LINK_H
#define HARNESS_LINK_H

#include <stdbool.h>

#include "harness_stub.h"

/* What the link needs from the layer above. */
void harness_on_reset(void);
void harness_on_byte(uint8_t byte);
uint8_t harness_reply_byte(uint32_t offset); /* Asked for more than once. */

void harness_link_open(const struct harness_board *board);
bool harness_link_step(void);             /* False if there was nothing to do. */
void harness_link_reply(uint32_t length); /* Only one reply is under way at a time. */
void harness_link_listen(void);           /* Call often: a UART may hold a single byte. */

#define HARNESS_CRC_START 0xFFFFFFFFu
uint32_t harness_crc(uint32_t crc, uint8_t byte); /* zlib's, once the result is inverted. */

static inline uint32_t harness_get(const uint8_t *bytes, int count)
{
    uint32_t value = 0;
    while (count--)
        value = value << 8 | bytes[count];
    return value;
}

static inline void harness_put(uint8_t *bytes, int count, uint32_t value)
{
    for (; count--; value >>= 8)
        *bytes++ = (uint8_t)value;
}

#endif
