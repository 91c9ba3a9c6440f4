"""A segment of the model in NumPy float64, which shares no code with the package."""

import numpy as np


def segment(weights, config, inputs, ids, states=None, answer=None):
    """Returns (z_H, z_L), the token logits and the two halting logits. `answer` is fed back."""
    w = {name: np.float64(value) for name, value in weights.items()}
    width = config.hidden_size
    ndim, broadcast = config.puzzle_emb_ndim, config.puzzle_emb_broadcast
    prefix = config.puzzle_emb_len or (0 if broadcast else -(-ndim // width))
    x = np.pad(w["embed_tokens.embedding_weight"][inputs], [(0, 0), (prefix, 0), (0, 0)])
    row, variant = divmod(np.asarray(ids), config.puzzle_emb_variants)
    for i in range(ndim):
        value = w["puzzle_emb.weights"][row, i]
        if config.puzzle_emb_variants > 1:
            value += w["embed_variant.embedding_weight"][variant, i]
        x[:, slice(None) if broadcast else [i // width], i % width] += value[:, None]
    if config.position_tables == "sudoku":
        box = round(config.seq_len**0.25)
        for cell, (i, j) in enumerate(np.ndindex(box * box, box * box)):
            for name, row in ("row", i), ("column", j), ("box", i - i % box + j // box):
                x[:, prefix + cell] += w[f"embed_coordinates.{name}"][row]
    if config.pos_encodings == "learned":
        x = (x + w["embed_pos.embedding_weight"]) / np.sqrt(2)
    if answer is not None:
        x[:, prefix:] += w["embed_answer.embedding_weight"][answer]
    x *= np.sqrt(width)

    def level(name, h):
        for i in range(getattr(config, f"{name}_layers")):
            h = _block(w, f"{name}_level.layers.{i}", config, h)
        return h

    z_H, z_L = states or (w["H_init"] + 0 * x, w["L_init"] + 0 * x)
    for _ in range(config.H_cycles):
        for _ in range(config.L_cycles):
            z_L = level("L", z_L + z_H + x)
        z_H = level("L" if config.architecture == "trm" else "H", z_H + z_L)
    q = z_H[:, 0] @ w["q_head.weight"].T + w["q_head.bias"]
    return (z_H, z_L), z_H[:, prefix:] @ w["lm_head.weight"].T, q


def _block(w, name, config, h):
    def norm(h):
        return h / np.sqrt(np.mean(h**2, -1, keepdims=True) + config.rms_norm_eps)

    def attention(h):
        qkv = h @ w[f"{name}.self_attn.qkv_proj.weight"].T
        q, k, v = qkv.reshape(*h.shape[:2], 3, config.num_heads, -1).transpose(2, 0, 3, 1, 4)
        if config.qk_norm:
            q, k = norm(q), norm(k)
        if config.pos_encodings == "rope":
            q, k = _turn(q, config), _turn(k, config)
        shares = np.exp(q @ k.swapaxes(-1, -2) / np.sqrt(q.shape[-1]))
        mixed = (shares / shares.sum(-1, keepdims=True) @ v).swapaxes(1, 2).reshape(h.shape)
        return norm(h + mixed @ w[f"{name}.self_attn.o_proj.weight"].T)

    def mlp(part, h, inner_norm=lambda x: x):
        is_local = config.local_mixing and part == "mlp"
        x = _convolved(h, w[f"{name}.local.taps"], config.seq_len) if is_local else h
        gate, up = np.split(x @ w[f"{name}.{part}.gate_up_proj.weight"].T, 2, -1)
        hidden = inner_norm(gate * up) / (1 + np.exp(-gate))
        return norm(h + hidden @ w[f"{name}.{part}.down_proj.weight"].T)

    h = mlp("mlp_t", h.swapaxes(1, 2)).swapaxes(1, 2) if config.mlp_t else attention(h)
    return mlp("mlp", h, norm) if config.normed_mlp else mlp("mlp", h)


def _convolved(h, taps, cells):
    out, side, first = h.copy(), round(cells**0.5), h.shape[1] - cells
    out[:, first:] = 0
    for i, j, down, across in np.ndindex(side, side, 3, 3):
        if 0 <= (row := i + down - 1) < side and 0 <= (column := j + across - 1) < side:
            out[:, first + i * side + j] += (
                taps[3 * down + across] * h[:, first + row * side + column]
            )
    return out


def _turn(x, config):
    (positions, size), theta = x.shape[-2:], config.rope_theta
    angles = np.arange(positions)[:, None] / theta ** (np.arange(0, size, 2) / size)
    if config.local_mixing:
        side, rates = round(config.seq_len**0.5), theta ** -(np.arange(0, size, 4) / size)
        cells = [(0, 0)] * (positions - config.seq_len) + list(np.ndindex(side, side))
        angles = np.array([[*(i * rates), *(j * rates)] for i, j in cells])
    turned = (x[..., : size // 2] + 1j * x[..., size // 2 :]) * np.exp(1j * angles)
    return np.concatenate([turned.real, turned.imag], -1)


def most_confident(weights, config, inputs, ids):
    """Returns the logits, the q_halt and the number of each puzzle's segment of highest q_halt."""
    states, history = None, []
    for _ in range(config.halt_max_steps):
        states, logits, q = segment(weights, config, inputs, ids, states)
        history.append((logits, q[:, 0]))
    logits, q_halt = map(np.stack, zip(*history, strict=True))
    best = q_halt.argmax(0), np.arange(len(ids))
    return logits[best], q_halt[best], best[0] + 1


def voted(weights, config, inputs, ids, symmetries):
    """As `most_confident`, for the winner of a vote over the symmetries."""
    votes = []
    for cells, names in zip(*symmetries, strict=True):
        logits, q_halt, steps = most_confident(weights, config, names[inputs[:, cells]], ids)
        logits[:, cells] = logits[:, :, names]
        votes.append(zip(logits, q_halt, steps, strict=True))

    def winner(*cast):
        def weight(logits):
            same = [q for x, q, _ in cast if np.array_equal(x.argmax(-1), logits.argmax(-1))]
            return np.sum(1 / (1 + np.exp(-np.array(same))))

        return max(cast, key=lambda vote: (weight(vote[0]), vote[1]))

    return tuple(map(np.stack, zip(*map(winner, *votes), strict=True)))
