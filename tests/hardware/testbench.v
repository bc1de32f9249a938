// A grid of digital cells, checked after every step against the files of `cenn hex --every-step`.
// Run it in their directory: iverilog -g2012 -I . -o bench testbench.v && vvp bench
module cenn_cell #(parameter W = 16, F = 8, K = 2, TAPS = 9, NEAREST = 1, WRAP = 0) (
    input clock, load,
    input [TAPS*W-1:0] A, B, neighbour_y, neighbour_u,
    input signed [W-1:0] z, x0,
    output reg signed [W-1:0] x,
    output signed [W-1:0] y
);
    localparam signed [63:0] ONE = 64'sd1 <<< F, LIMIT = 64'sd1 <<< (W - 1);
    reg signed [63:0] total;
    integer p;

    assign y = x > ONE ? ONE : x < -ONE ? -ONE : x;

    always @(posedge clock) begin
        total = (z - x) * ONE;
        for (p = 0; p < TAPS; p = p + 1)
            total = total + $signed(A[p*W +: W]) * $signed(neighbour_y[p*W +: W])
                          + $signed(B[p*W +: W]) * $signed(neighbour_u[p*W +: W]);
        if (NEAREST) total = total + ((ONE <<< K) >>> 1);
        total = x + (total >>> (F + K));
        if (!WRAP) total = total >= LIMIT ? LIMIT - 1 : total < -LIMIT ? -LIMIT : total;
        x <= load ? x0 : total[W-1:0];
    end
endmodule

module testbench;
    `include "cenn.vh"
    localparam W = WORD_BITS, CELLS = ROW_COUNT * COLUMN_COUNT;
    localparam TAPS = TEMPLATE_ROW_COUNT * TEMPLATE_COLUMN_COUNT;

    reg [W-1:0] A[0:TAPS-1], B[0:TAPS-1], z[0:0], u[0:CELLS-1], x0[0:CELLS-1];
    reg [W-1:0] expected_x[0:STATE_COUNT*CELLS-1], expected_y[0:CELLS-1];
    wire [W-1:0] x[0:CELLS-1], y[0:CELLS-1];
    wire [TAPS*W-1:0] packed_A, packed_B;
    reg clock = 0, load = 1;

    function integer map_index(input integer index, input integer length);
        if (BOUNDARY == "periodic") map_index = (index % length + length) % length;
        else map_index = index < 0 ? 0 : index >= length ? length - 1 : index;
    endfunction

    genvar i, p;
    for (p = 0; p < TAPS; p = p + 1) assign {packed_A[p*W +: W], packed_B[p*W +: W]} = {A[p], B[p]};
    for (i = 0; i < CELLS; i = i + 1) begin : cells
        wire [TAPS*W-1:0] neighbour_y, neighbour_u;
        for (p = 0; p < TAPS; p = p + 1) begin : taps
            localparam integer R = i / COLUMN_COUNT + p / TEMPLATE_COLUMN_COUNT - TEMPLATE_ROW_COUNT / 2;
            localparam integer C = i % COLUMN_COUNT + p % TEMPLATE_COLUMN_COUNT - TEMPLATE_COLUMN_COUNT / 2;
            localparam integer SOURCE = map_index(R, ROW_COUNT) * COLUMN_COUNT + map_index(C, COLUMN_COUNT);
            localparam IS_FIXED = BOUNDARY == "fixed"
                && (R < 0 || R >= ROW_COUNT || C < 0 || C >= COLUMN_COUNT);
            assign neighbour_y[p*W +: W] = IS_FIXED ? BOUNDARY_VALUE : y[SOURCE];
            assign neighbour_u[p*W +: W] = IS_FIXED ? BOUNDARY_VALUE : u[SOURCE];
        end
        cenn_cell #(W, FRACTION_BITS, DT_SHIFT, TAPS, ROUNDING == "nearest", OVERFLOW == "wrap")
            unit (clock, load, packed_A, packed_B, neighbour_y, neighbour_u, z[0], x0[i], x[i], y[i]);
    end

    integer step, index, error_count = 0;
    initial begin
        $readmemh("A.hex", A); $readmemh("B.hex", B); $readmemh("z.hex", z);
        $readmemh("u.hex", u); $readmemh("x0.hex", x0);
        $readmemh("x.hex", expected_x); $readmemh("y.hex", expected_y);
        #1 clock = 1; #1 clock = 0; load = 0;
        for (step = 0; step < STEP_COUNT; step = step + 1) begin
            #1 clock = 1; #1 clock = 0;
            for (index = 0; index < CELLS; index = index + 1)
                error_count += x[index] !== expected_x[step*CELLS + index];
        end
        for (index = 0; index < CELLS; index = index + 1) error_count += y[index] !== expected_y[index];
        $display("%0d errors in %0d words", error_count, (STEP_COUNT + 1) * CELLS);
    end
endmodule
