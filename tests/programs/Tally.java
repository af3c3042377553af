// Like tally.py, on a pool of threads. Other paths make work for the compiler and the collector.
import com.sun.net.httpserver.HttpServer;
import java.net.InetSocketAddress;
import java.util.UUID;
import java.util.concurrent.Executors;
import java.util.concurrent.atomic.AtomicInteger;
import java.util.stream.IntStream;

public class Tally {
    public static void main(String[] arguments) throws Exception {
        var token = UUID.randomUUID();
        var requests = new AtomicInteger();
        var server = HttpServer.create(new InetSocketAddress("127.0.0.1", 8000), 0);
        server.setExecutor(Executors.newFixedThreadPool(4));
        server.createContext("/", exchange -> {
            var answer = exchange.getRequestURI().getPath().equals("/")
                ? token + ":" + requests.incrementAndGet()
                : "" + IntStream.range(0, 50_000).parallel().mapToObj(Integer::toString).distinct().count();
            exchange.sendResponseHeaders(200, 0);
            exchange.getResponseBody().write(answer.getBytes());
            exchange.close();
        });
        server.start();
    }
}
