"""The cost model: every size at which one method stops paying and another takes over.

A rule divides a size by its figure here to get its offer's cost, so at the figure the two methods
should be about equally fast. The name in brackets is the comparison that tests it, in
`experiments/benchmark_costs.py`. `docs/speed.md` has the results.
"""

# Between rules.
FITTED_DIMENSIONS = 32  # [fitted] Above, an independent proposal is seldom accepted.
LABELS_PER_DIMENSION = 18  # [labels] Below, the summed-out posterior is far from normal.
SLICED_ELEMENTS = 16  # [sliced] Above, independent elements are sliced, not moved jointly.
INTERWOVEN_PARENT = 64  # [parent] Elements of a parent, each of which takes a pass over the data.
INTERWOVEN_EFFECTS = 32  # [effects] More non-normal effects inform their scale well by themselves.
NEIGHBOUR = 256  # [neighbour] Elements that join a Hamiltonian step, whatever that moves.
ELLIPTICAL_DIMENSIONS = 16  # [elliptical] Its slices cost about this many plain ones.
DENSE_GAUSSIAN = 1500  # [dense, colours] Elements of a precision that is factorised densely.
SPARSE_AS_DENSE = 200  # [process] Elements that are whitened, or regressed on, by a dense matrix.
JOINED = 4  # [chain, band] Gaussian elements that are joined in larger groups slow their scales.
CLUSTER = 16  # [saturated, crossed] Gaussian groups up to this size count as neither.
SATURATED = 2.5  # [saturated] Squares for each Gaussian element. With fewer, scales mix slowly.

# Between the layouts of one rule.
SMALL_SITE = 16  # [small] A Gaussian site up to this size joins the dense border.
BORDER = 64  # [border] Elements of a Gaussian block's dense border.
CELLS_PER_ROW = 12  # [table] Cells for each one filled, up to which a cross-table is dense.
FILL = 20  # [fill] Steps of a sparse factorisation, over its size to the power 1.5.
CROSSED_FILL = 4  # [crossed] The same over its entries, where factors could be drawn in turn.
UNSPLIT_PARENTS = 5  # [adapted] Parents of whitened latents that share one learnt proposal.
ROWS_PER_PASS = 30  # [passes] A collapsed regression's order, for each pass over its local scales.
FEW_VALUES = 8  # [values] Up to here each value of a label gets code of its own.
FEW_STATES = 5  # [states] Up to here each pair of a chain's states gets code of its own.
JOINT_STATES = 4096  # [joint] Values of tied elements that are enumerated, if exchanges would do.

# Limits on time, memory and range.
CARRIED = 60_000  # Rows times searched elements. Above, effects are carried if modes are likely.
ADAPTED_DIMENSIONS = 8  # Of a proposal that warm-up can learn, for parents that belong together.
DIFFERENCED = 64  # Elements whose gradient is taken by differences, at two passes for each.
PARENTS = 256  # Elements that move with whitened latents, for a factorisation every few.
LOOP = 10  # Statements from one line, from which they are rolled up into one.
THINNINGS = 40  # Binomial children of one count, each of which gets code of its own.
LINKS = 300  # Steps times pairs of states, up to which each link of a chain gets its own code.
PICKED = 10_000  # Elements of a term for each label, whose places are all listed while planning.
FIXED_TERMS = 40  # Finding a precision's fixed matrices traces every term four times.
SHARED_WARMUP = 50_000  # With larger terms, proposals wasted in warm-up outweigh a compilation.
STATES = 64  # A Markov chain's tables hold the square of this for each step.
SPARE_STATES = 64  # Joint values, each a pass over the rows, where single moves would do.
JOINT_TABLE = 2**20  # Joint values times rows, where exchanges might not reach every state.
TABLE = 20_000_000  # Elements of a table that is made in every sweep: 160 MB.
DESIGN = 100_000_000  # Elements of a dense design that is made once: 800 MB.
SPARSE_STEPS = 50_000_000  # Of a sparse factorisation: 800 MB.
FACTORISED = 3000  # The order of a collapsed regression's matrix: 72 MB.
