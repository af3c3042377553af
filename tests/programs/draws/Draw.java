// For each line of input, prints what the default generator gives, which leaves some of what it has read ahead.
public class Draw {
    public static void main(String[] arguments) throws Exception {
        var random = new java.security.SecureRandom();
        while (System.in.read() >= 0) {
            System.out.println(Long.toHexString(random.nextLong()) + " " + java.util.UUID.randomUUID());
        }
    }
}
