// Packs 4-bit matrices into panels, and widens those to float32.
#include "four_bit.h"

// From a word whose codes are in order to one with the first four in the low halves of its bytes.
static uvec interleave_halves(uvec words) {
    uvec swapped = (words ^ words >> 8) & 0x0000ff00;
    words ^= swapped | swapped << 8;
    swapped = (words ^ words >> 4) & 0x00f000f0;
    return words ^ (swapped | swapped << 4);
}

void four_bit_pack_panel(const Matrix *m, int panel, const int *rows, const Weights *from) {
    const size_t groups = m->inputs / m->group, words = m->group / WORD_CODES;
    const size_t size = scale_bytes(m->four_bit.scale_type);
    char *group = memset(group_at(m, panel, 0), 0, groups * group_bytes(m));
    for (size_t g = 0; g < groups; g++, group += group_bytes(m)) {
        char *codes = group + group_header_bytes(m->four_bit);
        for (int column = 0; column < TILE_COLS; column++) {
            if (rows[column] < 0) continue;
            size_t at = rows[column] * groups + g;
            const char *source = (const char *)from->values + at * words * 4;
            for (size_t i = 0; i < size; i++)
                group[column * size + i] = ((const char *)from->group_scales)[at * size + i];
            if (m->four_bit.has_zeros) group[TILE_COLS * size + column] = (char)from->zeros[at];
            for (size_t word = 0; word < words; word++)
                memcpy(codes + word * CODE_STEP_BYTES + column * 4, source + word * 4, 4);
        }
        for (char *at = codes; at < codes + words * CODE_STEP_BYTES; at += sizeof(vec)) {
            uvec interleaved = interleave_halves((uvec)vec_load(at));
            memcpy(at, &interleaved, sizeof interleaved);
        }
    }
}

INLINE void widen_word(bool e2m1, const char *codes, const vec *scales, const uvec *zeros,
                       PanelRow *out) {
    UNROLL for (int v = 0; v < TILE_VECS; v++) {
        uvec words = (uvec)vec_load(codes + v * sizeof(vec));
        UNROLL for (int k = 0; k < WORD_CODES; k++) {
            uvec integers = code_integers(e2m1, words, k / 4) >> k % 4 * 8 & 0xff;
            out[k][v] = __builtin_convertvector((ivec)(integers - zeros[v]), vec) * scales[v];
        }
    }
}

void four_bit_widen(const Matrix *m, int panel, int first, int end, PanelRow *out) {
    const FourBitForm form = m->four_bit;
    const char *group = group_at(m, panel, first);
    for (int skipped = first % m->group; first < end; group += group_bytes(m), skipped = 0) {
        vec scales[TILE_VECS];
        uvec zeros[TILE_VECS];
        UNROLL for (int v = 0; v < TILE_VECS; v++) {
            scales[v] = load_scales(form.scale_type, group, v);
            zeros[v] = load_zeros(form, group, v);
        }
        const char *codes = group + group_header_bytes(form);
        codes += skipped / WORD_CODES * CODE_STEP_BYTES;
        for (int stop = MIN(end, first - skipped + m->group); first < stop; first += WORD_CODES) {
            if (form.codes == E2M1) widen_word(true, codes, scales, zeros, out);
            else widen_word(false, codes, scales, zeros, out);
            codes += CODE_STEP_BYTES;
            out += WORD_CODES;
        }
    }
}

void four_bit_row(const Matrix *m, int output, float *out) {
    enum { PIECE = 64 };
    const int column = output % TILE_COLS;
    const float row_scale = m->four_bit.has_row_scales ? m->scales[output] : 1;
    PanelRow widened[PIECE];
    for (int first = 0; first < m->inputs; first += PIECE) {
        int end = MIN(first + PIECE, m->inputs);
        four_bit_widen(m, output / TILE_COLS, first, end, widened);
        for (int k = first; k < end; k++) {
            float weight = widened[k - first][column / LANES][column % LANES];
            out[m->four_bit.has_order ? m->order[k] : k] = weight * row_scale;
        }
    }
}
