# Asks the shop, with nothing but bash: shop order tea
shop() {
    local IFS=/ connection
    exec {connection}<>/dev/tcp/127.0.0.1/8000 || return
    printf 'GET /%s HTTP/1.0\r\n\r\n' "$*" >&"$connection"
    tail -n 1 <&"$connection"
    exec {connection}>&-
}

serve() {
    python3 shop.py 2>/dev/null &
    until shop total 2>/dev/null; do
        kill -0 $! 2>/dev/null || return
        sleep .02
    done
}
